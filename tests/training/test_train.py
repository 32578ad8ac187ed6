import json

import pytest
import safetensors.torch
import torch
import yaml

import zoo
from tests.helpers import SIX, TINY, assert_near, write_clips, write_images
from zoo.data.batch import Batch
from zoo.data.loader import TrainingBatches
from zoo.data.splits import Split
from zoo.runs.folder import RunFolder
from zoo.runs.run import Run
from zoo.settings.resolve import resolve
from zoo.training import api, trainer
from zoo.training.optimizer import build_optimizer, learning_rate
from zoo.utils.errors import InputError

pytestmark = pytest.mark.usefixtures("in_tmp")


def weights(result):
    return safetensors.torch.load_file(result.path / "model.safetensors")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_run_folder_holds_what_is_promised():
    result = zoo.train(mixer="gla", seed=3, **TINY, **{"trainer.eval_every": 3})
    assert result.path.parent.name == "runs"
    assert result.path.name.startswith("recall-gla-")
    stored = json.loads((result.path / "result.json").read_text())
    assert [stored[key] for key in ("format", "mixer", "task", "seed", "steps")] == [2, "gla", "recall", 3, 4]
    assert stored["params"] == sum(tensor.numel() for tensor in weights(result).values())
    assert stored["test"] == result.test != result.validation
    config = yaml.safe_load((result.path / "config.yaml").read_text())
    assert [config["mixer"][key] for key in ("name", "heads", "short_conv", "seq_len")] == ["gla", 4, 3, 18]
    assert [json.loads(line)["step"] for line in (result.path / "metrics.jsonl").read_text().splitlines()] == [3, 4]
    assert torch.load(result.path / "checkpoint.pt", weights_only=True)["progress"]["step"] == 4


def test_load_and_eval_give_the_trained_model():
    result = zoo.train(mixer=["orchid", "attention"], **TINY)
    model = zoo.load(result.path)
    assert not model.training
    inputs, targets = model.task.load(0)["test"]
    assert torch.nn.functional.cross_entropy(model(inputs), targets).item() == pytest.approx(result.test["loss"])
    assert api.evaluate_run(result.path, {}) == {"validation": result.validation, "test": result.test}


def test_training_leaves_the_global_generator_alone_and_does_not_depend_on_it():
    before = torch.get_rng_state()
    first = zoo.train(out="a", model={"dropout": 0.1}, **TINY)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(99)
    torch.testing.assert_close(
        weights(zoo.train(out="b", model={"dropout": 0.1}, **TINY)), weights(first), rtol=0, atol=0
    )
    assert zoo.train(seed=1, model={"dropout": 0.1}, **TINY).test != first.test


def test_it_learns_and_stops_at_the_target():
    options = {"task.length": 8, "trainer.max_steps": 600, "trainer.batch_size": 32, "trainer.eval_every": 25}
    result = zoo.train(mixer="attention", **TINY | options | {"model.dim": 32, "trainer.target_accuracy": 0.8})
    assert result.reached_target
    assert result.steps < 600
    assert result.validation["accuracy"] >= 0.8 > result.validation["guessing"]


@pytest.mark.parametrize("task", ["recall", "mqar"])
def test_accumulation_changes_nothing(task):
    settings = TINY | {"task": task, "task.length": 32, "mixer": "hyena"}
    whole, split = (zoo.train(out=str(n), trainer={"accumulate": n}, **settings) for n in (1, 3))
    for name, tensor in weights(whole).items():
        assert_near(weights(split)[name], tensor, 1e-3)


def test_mixed_precision_is_used_and_close():
    exact, mixed = (zoo.train(trainer={"precision": precision}, **TINY).test["loss"] for precision in ("fp32", "bf16"))
    assert mixed != exact
    assert mixed == pytest.approx(exact, rel=0.02)


@pytest.mark.slow
def test_compiled_training_gives_the_same_run():
    eager, compiled = (zoo.train(out=str(flag), trainer={"compile": flag}, **TINY) for flag in (False, True))
    assert compiled.test["loss"] == pytest.approx(eager.test["loss"], rel=1e-3)
    assert weights(compiled).keys() == weights(eager).keys()


def test_workers_change_nothing(in_tmp):
    task = {"name": "cifar10", "path": write_images(in_tmp / "data")}
    settings = {"task": task, "model": {"dim": 8, "dropout": 0.1}, "trainer.max_steps": 5, "trainer.batch_size": 7}
    alone, helped = (zoo.train(out=str(n), trainer={"workers": n}, **settings) for n in (0, 2))
    torch.testing.assert_close(weights(helped), weights(alone), rtol=0, atol=0)


def test_each_process_fetches_only_its_own_examples():
    asked = []
    split = Split(20, lambda rows: asked.append(rows.tolist()) or Batch(rows, rows))
    whole, *shares = (
        TrainingBatches(split, lambda inputs, generator: inputs, 0, 7, *place)[2].inputs.tolist()
        for place in ((0, 1), (0, 2), (1, 2))
    )
    assert asked[1:] == shares == [whole[:4], whole[4:]]


def test_a_checkpoint_with_a_changed_tensor_is_named():
    result = zoo.train(out="run", **TINY)
    (result.path / "result.json").unlink()
    file, tensor = result.path / "checkpoint.pt", weights(result)["encoder.weight"].numpy().tobytes()
    assert tensor in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(tensor, bytes(len(tensor))))
    with pytest.raises(InputError, match=r"checkpoint\.pt is damaged"):
        zoo.train(out="run", **TINY)


@pytest.mark.parametrize("mixer", [*SIX, "identity"])
@pytest.mark.parametrize("task", ["cifar10", "speech"])
def test_every_mixer_learns_from_files_in_both_directions(mixer, task, in_tmp):
    root = (write_images if task == "cifar10" else write_clips)(in_tmp / "data")
    budget = {"max_steps": 12, "batch_size": 8, "lr": 0.01}
    result = zoo.train(mixer=mixer, task={"name": task, "path": root}, model={"dim": 8}, trainer=budget)
    assert result.test["accuracy"] == 1
    model = zoo.load(result.path)
    assert not model.backbone.blocks[0].mixer.causal
    file = next(root.glob("*/*"))
    assert model.labels[model(model.preprocess(file)).argmax()] == file.parent.name


@pytest.mark.parametrize(("saves", "optimizer"), [*((saves, "adamw") for saves in range(1, 10)), (4, "muon")])
def test_a_run_killed_after_any_checkpoint_resumes_bit_for_bit(saves, optimizer, monkeypatch):
    settings = TINY | {"trainer.eval_every": 2, "model.dropout": 0.1, "task.train_examples": 12}
    settings["trainer.optimizer"] = optimizer
    unbroken = zoo.train(out="unbroken", **settings)
    write_checkpoint, remaining = RunFolder.write_checkpoint, iter(range(saves - 1, -1, -1))

    def die_after_writing(folder, state):
        write_checkpoint(folder, state)
        if not next(remaining):
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(trainer.Trainer, "_save_if_due", trainer.Trainer._save)
        patch.setattr(RunFolder, "write_checkpoint", die_after_writing)
        with pytest.raises(SystemExit):
            zoo.train(out="broken", **settings | {"trainer.accumulate": 1})
    resumed = zoo.train(out="broken", **settings)
    torch.testing.assert_close(weights(resumed), weights(unbroken), rtol=0, atol=0)
    rows = [
        [json.loads(line) | {"seconds": 0} for line in (r.path / "metrics.jsonl").open()] for r in (resumed, unbroken)
    ]
    assert rows[0] == rows[1]


def test_a_finished_run_is_reported_and_never_overwritten():
    result = zoo.train(out="run", **TINY)
    before = contents(result.path)
    assert zoo.train(out="run", trainer={"device": "cpu", "quiet": True}, **TINY) == result
    for change, message in [
        ({"trainer.lr": 0.5}, r"trainer\.lr is \S+ there and 0\.5 here"),
        ({"mixer": "gla"}, "mixer is orchid there and gla here"),
        ({"mixer": ["orchid", "gla"]}, r"mixer is orchid there and orchid\+gla here"),
        ({"seed": 1}, "seed is 0 there and 1 here"),
    ]:
        with pytest.raises(InputError, match=message):
            zoo.train(out="run", **TINY | change)
    assert contents(result.path) == before


def test_a_folder_with_other_files_or_another_writer_is_refused(in_tmp):
    (in_tmp / "notes").mkdir()
    (in_tmp / "notes/mine.txt").write_text("keep")
    for occupied in ("notes", "notes/mine.txt"):
        with pytest.raises(InputError, match="not a run or an empty folder"):
            zoo.train(out=occupied, **TINY)
    assert contents(in_tmp / "notes") == {"mine.txt": b"keep"}
    with RunFolder(in_tmp / "busy").claim(resolve(TINY)), pytest.raises(InputError, match="Another process"):
        zoo.train(out="busy", **TINY)


def test_a_run_knows_its_data_by_content(in_tmp):
    def name(path):
        return Run.create({"task": "cifar10", "task.path": path}).config.name

    first = name(write_images(in_tmp / "a"))
    assert name((in_tmp / "a").rename("b")) == first
    (in_tmp / "b/red/0.png").write_bytes((in_tmp / "b/red/1.png").read_bytes())
    assert name("b") != first


def test_divergence_stops_the_run_and_keeps_a_good_checkpoint():
    with pytest.raises(InputError, match=r"diverged.*lower trainer\.lr"):
        zoo.train(out="run", trainer={"lr": 1e30}, **TINY)
    with pytest.warns(UserWarning, match="has no final weights"):
        model = zoo.load("run")
    assert model(model.task.load(0)["test"][0]).isfinite().all()


@pytest.mark.parametrize("file", ["config.yaml", "model.safetensors", "result.json"])
@pytest.mark.parametrize("content", [b"", b"{]", b"format: 1"])
def test_a_damaged_file_is_named(file, content):
    (zoo.train(out="run", **TINY).path / file).write_bytes(content)
    with pytest.raises(InputError, match=f"{file} is damaged"):
        zoo.train(out="run", **TINY) if file == "result.json" else zoo.load("run")


def test_a_config_saved_on_windows_loads_and_a_later_format_is_refused():
    result = zoo.train(**TINY)
    config = result.path / "config.yaml"
    text = config.read_text()
    config.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert zoo.train(**TINY) == result
    config.write_text(text.replace("format: 2", "format: 3"))
    with pytest.raises(InputError, match="Upgrade mixer-zoo"):
        zoo.load(result.path)


def test_filters_and_state_parameters_take_no_weight_decay():
    backbone = zoo.Backbone(["mamba", "hyena"], dim=8, mlp="none")
    groups = build_optimizer(backbone, resolve({}).trainer)[0].param_groups
    decayed = {id(parameter) for group in groups if group["weight_decay"] for parameter in group["params"]}
    names = {name.split(".", 3)[3] for name, parameter in backbone.named_parameters() if id(parameter) in decayed}
    assert names == {
        f"{layer}.weight" for layer in ("in_proj", "conv1d", "x_proj", "dt_proj", "out_proj", "short_conv")
    }


def test_the_schedule_warms_up_and_decays():
    options = resolve({"trainer": {"lr": 1, "max_steps": 110, "warmup_steps": 10}}).trainer
    assert [learning_rate(step, options) for step in (0, 9, 60, 110)] == pytest.approx([0.1, 1, 0.5, 0])
