import base64
import json
import re
import unicodedata
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import ess
import zoo
from tests.helpers import TINY, write_clips, write_images
from zoo.analysis.audit.runs import _can_penalise
from zoo.hf.positions import position_limit
from zoo.runs.run import Run


def test_several_runs_side_by_side_on_the_same_inputs(zoo_command, in_tmp):
    for mixer, seed in (("gla", 0), ("orchid", 1)):
        zoo.train(mixer=mixer, seed=seed, out=f"<{mixer}>", **TINY)
    code, printed, _ = zoo_command("audit", "<gla>", "<orchid>", "out=mon audit", "inputs=3")
    assert code == 0
    assert all(word in printed for word in ("layer 1", "backward", "untrained", "Measured: exact", "Not learned"))
    assert "&lt;orchid&gt;" in (in_tmp / "mon audit/ess.html").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="Pick one"):
        ess.Report.load("mon audit/ess.json")
    stored = ess.Report.load("mon audit/ess.json", name="<orchid>")
    inputs = Run.open("<gla>").examples(3).inputs
    assert stored.average() == pytest.approx(ess.audit(zoo.load("<orchid>"), inputs).average())
    assert stored.untrained.average() != pytest.approx(stored.average())


@pytest.mark.parametrize(("task", "write"), [("cifar10", write_images), ("speech", write_clips)])
def test_one_run_gets_its_audit_in_its_folder(zoo_command, in_tmp, task, write):
    settings = {
        "task": {"name": task, "path": write(in_tmp / "data")},
        "model": {"dim": 8},
        "trainer": {"max_steps": 1},
    }
    zoo.train(mixer="attention", out="run", **settings)
    assert zoo_command("audit", "run", "cuts=[30]", "tol=0.01")[0] == 0
    report = ess.Report.load("run/ess.json")
    assert (report.tols, report.measurements[0].cuts) == ([0.01], [30])
    assert report.average(direction="backward") > 1
    assert zoo.train(mixer="attention", out="run", **settings).steps == 1


def test_ess_during_training_leaves_the_weights_alone(in_tmp, capsys):
    settings = TINY | {"model.dropout": 0.1}
    plain, logged = zoo.train(out="plain", **settings), zoo.train(out="logged", trainer={"ess_every": 2}, **settings)
    weights = (safetensors.torch.load_file(run.path / "model.safetensors") for run in (plain, logged))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    rows = [json.loads(line) for line in (logged.path / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [0, 2, 4]
    assert rows[-1]["ess"] == logged.ess == plain.ess != rows[0]["ess"]
    assert f"{plain.ess['backward']['entropy']:.1f} of" in capsys.readouterr().out.partition("logged")[0]


def test_a_mixer_without_realize_gets_only_a_total(zoo_command, own_registries):
    @zoo.register_mixer("mine")
    class Mine(zoo.Mixer):
        def forward(self, x):
            return x.cumsum(1)

    result, width = zoo.train(mixer="mine", out="alone", **TINY), TINY["model.dim"]
    assert list(result.ess["forward"]) == ["total"]
    assert result.ess["forward"]["total"] == pytest.approx(2 * width, rel=1e-3)  # a sum for each channel and layer
    code, printed, _ = zoo_command("audit", "alone", "seconds=3")
    assert (code, "Jacobian total" in printed, "per channel" in printed) == (0, True, False)
    assert ess.Report.load("alone/ess.json").total() == pytest.approx(width, rel=1e-3)
    assert "Only the total includes layer 0" in zoo.train(mixer=["mine", "gla"], out="hybrid", **TINY).ess["note"]
    code, printed, _ = zoo_command("audit", "hybrid", "seconds=3")
    assert (code, "Total only: layer 0." in printed, "layer 1  recurrence  forward" in printed) == (0, True, True)
    assert zoo_command("audit", "hybrid", "method=jacobian", "seconds=0.1")[0] == 0
    assert [one.layer for one in ess.Report.load("hybrid/ess.json").jacobians][-1] == "layer 1"


def test_advice_names_no_option_that_a_plugin_lacks(zoo_command, own_registries):
    @zoo.register_mixer("single")
    class Single(zoo.Mixer):
        def realize(self, x):
            op = ess.Recurrence(*x.new_ones(2, 1, 1, x.shape[1], 1), x.new_full((1, 1, 1, 1), -0.1))
            return ess.Realization({"main": (op, x[:, None])}, lambda mixed: mixed["main"][:, 0])

    zoo.train(mixer="single", out="run", **TINY)
    printed = " ".join(zoo_command("audit", "run")[1].split())
    assert "A state of 1 is always full. If accuracy falls short, give it a state of 8 or more." in printed
    assert "state_size" not in printed


def test_a_sweep_is_named_by_its_settings_with_one_figure_and_advice_said_once(zoo_command, in_tmp):
    runs = [str(zoo.train(mixer={"name": "gla", "state_size": 1}, seed=seed, **TINY).path) for seed in (0, 1)]
    printed = " ".join(zoo_command("audit", *runs, "out=sweep", "untrained=false")[1].split())
    page = (in_tmp / "sweep/ess.html").read_text(encoding="utf-8")
    assert re.findall("<h3>(.*?)</h3>", page)[:2] == ["gla seed=0", "gla seed=1"]
    for text in (printed, page):
        assert text.count("It fills its state") == text.count("mixer.state_size=8") == 1
    (figure,) = re.findall(r'base64,([^"]+)" alt="[^"]*against position', page)
    assert all(name in base64.b64decode(figure).decode() for name in ("gla seed=0", "gla seed=1"))
    assert ess.Report.load("sweep/ess.json", name="gla seed=1").name == Path(runs[1]).name


def test_only_a_learned_decay_that_has_no_penalty_yet_can_be_penalised():
    def can_penalise(**settings):
        run = Run.open(zoo.train(**TINY | settings).path)
        return _can_penalise(run, run.examples(1))

    assert can_penalise(mixer="gla")
    assert not can_penalise(mixer="la")
    assert not can_penalise(**{"mixer": "gla", "trainer.decay_penalty": 0.1})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "Name some runs"),
        ("nowhere", "not a run folder"),
        ("run cut=3", "Did you mean 'cuts'"),
        ("run cuts=[99]", "layer 0: The cut 99 is out of range"),
        ("run method=guess", "Unknown method"),
        ("run out=run/config.yaml", "must be a folder"),
        ("run out=run/config.yaml/audit", "must be a folder"),
        ("run/config.yaml", "not a run folder"),
        ("run cuts=[]", "at least one position"),
        ("run tokens=8", "tokens= is for a pretrained model"),
        ("run hf:gpt2", "text=FILE"),
        ("hf:gpt2 text=nothing.txt", "Cannot read"),
        ("hf:./run text=run/config.yaml", "./run has no config.json"),
    ],
)
def test_bad_input_is_named(zoo_command, command, message):
    zoo.train(out="run", **TINY)
    code, printed, error = zoo_command("audit", *command.split())
    assert code == 2
    assert message in error
    assert "Measured" not in printed


def test_every_stretch_of_a_text_gets_the_tokenizers_marks(zoo_command, in_tmp):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "café", "b", "c", "d"]
    (in_tmp / "bert").mkdir()
    (in_tmp / "bert/vocab.txt").write_text("\n".join(words), encoding="utf-8")
    transformers.BertTokenizer.from_pretrained("bert", do_lower_case=False).save_pretrained("bert")
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5
    )
    model = transformers.BertModel(config)
    model.save_pretrained("bert")
    (in_tmp / "story.txt").write_text(unicodedata.normalize("NFD", "café b c d b"), encoding="utf-8")
    assert zoo_command("audit", "hf:bert", "text=story.txt", "tokens=4", "out=audit")[0] == 0
    report, expected = ess.Report.load("audit/ess.json"), ess.audit(model, torch.tensor([[2, 5, 6, 3], [2, 7, 8, 3]]))
    assert report.tokens == ["[CLS]", "café", "b", "[SEP]"]
    torch.testing.assert_close(report.measurements[0].entropy, expected.measurements[0].entropy, rtol=1e-4, atol=0)
    assert "raise tokens=" in zoo_command("audit", "hf:bert", "text=story.txt", "tokens=2")[2]
    (in_tmp / "story.txt").write_text(" \n\n ")
    assert "holds no text" in zoo_command("audit", "hf:bert", "text=story.txt")[2]


@pytest.mark.slow
def test_a_pretrained_model_on_text_however_it_was_saved(zoo_command, in_tmp):
    text = "The café was empty.\nNobody came.\n" * 4
    reports = []
    for name, content in (("clean", text.encode()), ("windows", text.replace("\n", "\r\n").encode("utf-8-sig"))):
        (in_tmp / f"{name}.txt").write_bytes(content)
        code, _, error = zoo_command(
            "audit", "hf:distilbert/distilgpt2", f"text={name}.txt", "tokens=16", f"out={name}"
        )
        if "Could not load" in error:
            pytest.skip("the Hugging Face Hub is out of reach")
        assert code == 0
        reports.append(ess.Report.load(f"{name}/ess.json"))
    assert str(reports[0]) == str(reports[1])
    assert "".join(reports[1].tokens).startswith(text[:32])
    assert [(one.groups, one.width, len(one.cuts)) for one in reports[0].measurements] == [(12, 64, 15)] * 6
    assert "token by token" in (in_tmp / "clean/ess.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("modality", ["image", "audio"])
def test_a_model_of_images_or_audio_and_its_untrained_twin(zoo_command, in_tmp, modality):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    if modality == "image":
        model = transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=16, patch_size=4))
        processor, data = transformers.ViTImageProcessor(size=16), write_images(in_tmp / "data")
    else:
        config = transformers.Wav2Vec2Config(**sizes, conv_dim=[8] * 7, num_conv_pos_embedding_groups=2)
        model, processor = transformers.Wav2Vec2Model(config), transformers.Wav2Vec2FeatureExtractor()
        data = write_clips(in_tmp / "data")
    for part in (model, processor):
        part.save_pretrained("model")
    assert (
        zoo_command("audit", "hf:model", f"{modality}={data}", "inputs=3", "tokens=18", "untrained=true", "out=a")[0]
        == 0
    )
    report = ess.Report.load("a/ess.json")
    assert [one.entropy.shape for one in report.measurements] == [(3, 2, 16)] * 2
    assert report.untrained.average() != report.average() >= 1
    assert f"takes no text. Give it {modality}=FILE" in zoo_command("audit", "hf:model", "text=model/config.json")[2]


def test_the_real_limits_of_roberta_and_xlnet():
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    roberta = transformers.RobertaModel(transformers.RobertaConfig(**sizes, max_position_embeddings=514))
    xlnet = transformers.XLNetModel(transformers.XLNetConfig(vocab_size=9, d_model=8, n_layer=1, n_head=2))
    assert (position_limit(roberta), position_limit(xlnet)) == (512, None)
