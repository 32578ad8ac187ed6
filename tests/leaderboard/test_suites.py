import statistics

import pytest
import torch

import zoo
from tests.helpers import held_out, training_batches, write_clips, write_images
from tests.tagging.genes import random_dna, write_fasta
from zoo.leaderboard.cells import cells_of
from zoo.leaderboard.suite import Suite, load_suite
from zoo.runs.model import build_model, count_parameters
from zoo.runs.sizes import short_conv_taps
from zoo.utils.errors import InputError

LONGEST_ON_A_CPU = 1024


@pytest.fixture
def local_data(in_tmp):
    return {"cifar10.path": str(write_images(in_tmp / "images")), "speech.path": str(write_clips(in_tmp / "clips"))}


@pytest.mark.parametrize(
    ("row", "taps"),
    [
        ({"mixer": "mine"}, "3"),
        ({"mixer": "mine", "mixer.short_conv": 0}, "none"),
        ({"mixer": ["mine", "hyena"]}, "0/3"),
        ({"mixer": [{"name": "hyena", "short_conv": 2}, "attention"]}, "2/3"),
    ],
)
def test_only_a_users_row_without_a_short_convolution_gets_one(row, taps, own_registries):
    zoo.register_mixer("mine")(type("Mine", (zoo.mixers.GLA,), {}))
    (cell,) = cells_of(Suite(name="x", mixers={"row": row}, tasks=["recall"]), [])
    assert short_conv_taps(cell.config.to_dict()) == taps


def test_a_mixer_that_is_added_is_not_skipped():
    suite = load_suite("cpu", {"add": ["mamba2"]})
    assert [suite.is_skipped(mixer, "recall-40") for mixer in ("mamba2", "s4d")] == [False, True]
    assert load_suite("cpu", {"add": ["mamba2"], "skip": {"mqar": "mamba2"}}).is_skipped("mamba2", "mqar")


@pytest.mark.slow
@pytest.mark.parametrize("task", load_suite("paper", {}).tasks)
def test_every_cell_of_the_paper_suite_takes_a_step(task, local_data):
    """A cell's jobs differ only in their seed and learning rate."""
    cells = cells_of(load_suite("paper", local_data | {"tasks": [task]}), [])
    assert len(cells) == 7
    for cell in cells:
        made = cell.config.create_task()
        if made.seq_len <= LONGEST_ON_A_CPU:
            small = {"trainer.max_steps": 1, "trainer.batch_size": 2, "trainer.eval_examples": 2}
            assert 0 < zoo.train(**cell.settings | small).test["loss"] < 10
            continue
        batch = made.sample(1, torch.Generator()) if hasattr(made, "sample") else training_batches(made, 1)[0][:2]
        inputs, targets = (t.to("meta").expand(cell.config.trainer.batch_size, *t.shape[1:]) for t in batch)
        model = build_model(cell.config, made).to("meta")
        optimizer = torch.optim.AdamW(model.parameters())
        scores = model(inputs)
        assert scores.shape[:-1] == targets.shape
        scores.logsumexp(-1).mean().backward()  # the task's loss reads the targets, which meta lacks
        optimizer.step()
        assert len(optimizer.state) == len(list(model.parameters()))


def test_the_paper_suite_has_hyenas_grids_and_orchids():
    recall = [task for task in load_suite("paper", {}).tasks.values() if task["task"] == "recall"]
    lengths = [128, 512, 2048, 8192, 32_768, 131_072]
    by_length = {(length, vocab) for length in lengths for vocab in (20, 30)}
    by_vocab = {(length, vocab) for length in (128, 2048) for vocab in (20, 30, 40)} | {(2048, 10)}
    assert sorted((task["task.length"], task["task.vocab"]) for task in recall) == sorted(by_length | by_vocab)
    assert len(cells_of(load_suite("paper_slice", {}), [])) == 12


@pytest.mark.parametrize(
    ("name", "task"), [("cpu", "recall"), ("cpu", "cifar10"), ("ablations", "recall"), ("smoke", "recall")]
)
def test_parameter_counts_are_matched_where_a_mixer_has_the_option(name, task, local_data):
    cells = cells_of(load_suite(name, {"tasks": [task]} | (local_data if task == "cifar10" else {})), [])
    made = cells[0].config.create_task()
    held_out(made, "test")  # it finds the classes
    counts = {cell.mixer: count_parameters(build_model(cell.config, made)) for cell in cells}
    no_option = ("attention", "hyena+attention", "performer", "identity")
    matched = [counts[cell.mixer] for cell in cells if cell.mixer not in no_option and not cell.is_skipped]
    assert all(abs(count / statistics.median(matched) - 1) < 0.15 for count in matched)
    assert len({(cell.config.trainer, str(cell.config.model)) for cell in cells}) == 1


@pytest.mark.parametrize(("task", "tokens"), [("cifar10", 1024), ("speech", 16_000), ("ecoli", 1024)])
def test_the_long_suite_has_equal_parameters_and_steps(task, tokens, local_data, in_tmp):
    write_fasta(in_tmp / "genome.fa", {f"chr{n}": random_dna(20_000, n) for n in range(5)})
    (in_tmp / "genes.gff").write_text("".join(f"chr{n}\t.\tCDS\t9\t900\t.\t+\t0\t.\n" for n in range(5)))
    genome = {"ecoli.path": "genome.fa", "ecoli.annotation": "genes.gff"}
    cells = cells_of(load_suite("long", local_data | genome | {"tasks": [task]}), [])
    made = cells[0].config.create_task()
    held_out(made, "test")  # it finds the classes
    counts = [count_parameters(build_model(cell.config, made)) for cell in cells]
    assert counts == pytest.approx([33_000 if task == "ecoli" else 25_000] * 7, rel=0.01)
    assert {(cell.seq_len, cell.config.trainer) for cell in cells} == {(tokens, cells[0].config.trainer)}


def written(folder, text, encoding="utf-8"):
    (folder / "mine.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return load_suite("mine.yaml", {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_file_is_read_as_it_was_meant(in_tmp, encoding):
    text = "mixers:\n- gla\n- off: {mixer: gla, mixer.state_size: 8}\ntasks: recall\nseeds:\nnotes: café\n"
    suite = written(in_tmp, text + "settings: {mixer.state_size: 4, trainer.max_steps: 1e3}", encoding)
    cells = {cell.mixer: cell.config for cell in cells_of(suite, [])}
    assert {label: config.mixers[0]["state_size"] for label, config in cells.items()} == {"gla": 4, "off": 8}
    assert (cells["off"].trainer.max_steps, suite.seeds, suite.notes) == (1000, [0, 1, 2], ["café"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mixers:\n  gla:\n  gla: {mixer.state_size: 8}", "gla stands twice.*line 3"),
        ("mixers: [gla, gla: {mixer.state_size: 8}]", "a label stands twice"),
        ("mixers: {gla: {state_size: 8}}", "Did you mean 'mixer.state_size'"),
        ("mixers: [orchid]\nsettings: {mixer: gla}", "Use mixers="),
        ("mixers: [orchid]\nsettings: {task: mqar}", "cannot name a task"),
    ],
)
def test_a_suite_file_that_would_mislabel_a_row_is_refused(in_tmp, text, message):
    with pytest.raises(InputError, match=message):
        written(in_tmp, f"{text}\ntasks: recall")


def test_yes_and_no_are_class_names_in_a_list_and_switches_elsewhere(in_tmp):
    suite = written(in_tmp, "mixers: [gla]\ntasks: {speech: {task.classes: [yes, no], mixer.rotary: no}}")
    assert suite.tasks["speech"] == {"task.classes": ["yes", "no"], "mixer.rotary": False}
