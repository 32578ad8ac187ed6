import pytest

from tests.helpers import SIX, TINY, words, write_images


def test_train_then_eval_in_a_path_with_spaces_and_accents(zoo_command, in_tmp):
    out = "mes résultats, [1]/${run} a=b"
    code, printed, _ = zoo_command("train", "mixer=[gla,attention]", "mixer.heads=2", f"out={out}", *words(TINY))
    assert code == 0
    assert "step 4/4" in printed
    assert f"The run is in {out}" in printed
    assert "zoo train mixer=orchid " + " ".join(words(TINY)) in printed
    assert "\x1b" not in printed
    code, scores, _ = zoo_command("eval", out)
    assert code == 0
    assert scores.partition("\n")[2] in printed
    assert "guessing" in scores


def test_a_terminal_gets_a_progress_bar(zoo_command, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    bar = zoo_command("train", *words(TINY))[1].rpartition("━")[2]
    assert all(word in bar.partition("\n")[0] for word in ("loss", "accuracy", "left"))


def test_predict_needs_no_data_and_eval_follows_moved_data(zoo_command, in_tmp):
    write_images(in_tmp / "mes données")
    settings = ["task=cifar10", "task.path=mes données", "trainer.max_steps=15", "trainer.batch_size=8", "model.dim=16"]
    assert zoo_command("train", *settings, "out=run")[0] == 0
    (in_tmp / "mes données").rename("moved")
    code, printed, _ = zoo_command("predict", "run", "moved/red/0.png", "moved/green/0.png")
    assert code == 0
    assert [line.split()[1] for line in printed.splitlines()] == ["red", "green"]
    assert "does not exist" in zoo_command("eval", "run")[2]
    assert "accuracy 100.0%" in zoo_command("eval", "run", "task.path=moved")[1]
    assert "nothing.png does not exist" in zoo_command("predict", "run", "nothing.png")[2]


def test_list(zoo_command):
    assert all(f"  {name} " in zoo_command("list")[1] for name in [*SIX, "recall", "mqar", "cifar10", "speech"])
    printed = zoo_command("list", "gla", "recall", "trainer")[1]
    assert all(line in printed for line in ("mixer.short_conv=3", "vector, scalar", "task.vocab=20", "trainer.lr="))
    assert all(line in zoo_command("list", "base", "smoke")[1] for line in ("model=base", "depth: 6", "suite=smoke"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train orchid", "Write key=value"),
        ("train --mixer orchid", "as in mixer=orchid"),
        ("train task.path=clips", "add task=classify"),
        ("train task=speech task.classes=[yes]", "at least two names"),
        ("train mixer=orchd", "Did you mean 'orchid'"),
        ("train mixr=orchid", "Did you mean 'mixer'"),
        ("train mixer=", "needs a value"),
        ("train task=recal", "Did you mean 'recall'"),
        ("train task.vocb=40", "Did you mean 'task.vocab'"),
        ("train lr=0.1", "Did you mean 'trainer.lr'"),
        ("train mixer.transform=dfft", "Did you mean 'dft'"),
        ("train model=huge", "Unknown model preset"),
        ("train trainer.max_steps=many", "trainer.max_steps cannot be 'many'"),
        ("train trainer.max_steps=0", "greater than 0"),
        ("train trainer.lr=nan", "finite"),
        ("train trainer.target_accuracy=99", "less than or equal to 1"),
        ("train seed=1.5", "seed cannot be 1.5"),
        ("train mixer=gla mixer.short_conv=true", "not a switch"),
        ("train mixer.causal=true", "Orchid cannot be causal"),
        ("train mixer=gla model.dim=30", "heads (4) must divide dim (30)"),
        ("train model.depth=0", "depth must be positive"),
        ("train task.length=7", "length must be even"),
        ("train task=mqar task.pairs=40", "at least 4 × pairs"),
        ("train task=cifar10 task.patch=5", "patch must divide 32"),
        ("train task=speech task.path=nowhere", "nowhere does not exist"),
        ("train trainer.device=cpu trainer.precision=fp16", "needs a GPU"),
        ("train plugins=[nothing.py]", "Cannot read"),
        ("train model.dim=1000000", "GB of memory"),
        ("train model.depth=100000000", "GB of memory"),
        ("train task.length=1000000000", "GB of memory"),
        ("train task.vocab=100000000000", "GB of memory"),
        ("train trainer.batch_size=10000000000", "Lower trainer.batch_size"),
        ("train trainer.batch_size=1000000 trainer.accumulate=1", "Raise trainer.accumulate"),
        ("train mixer.dim=32 model.dim=16", "mixer.dim and model.dim differ"),
        ("train mixer=mine plugin=mine.py", "Did you mean 'plugins'"),
        ("train mixer=mine", "its file in plugins="),
        ("train trainer.epochs=3", "'trainer.epochs'. Choose from"),
        ("train trainer.max_step=3", "Did you mean 'trainer.max_steps'"),
        ("train trainer.lr=fast", "It should be a valid number."),
        ("eval nowhere", "not a run folder: it does not exist"),
        ("predict run", "Name a run folder and some files"),
        ("list orchd", "Did you mean 'orchid'"),
    ],
)
def test_bad_input_is_named_before_any_work(zoo_command, in_tmp, command, message):
    code, _, error = zoo_command(*command.split())
    assert code == 2
    assert message in error
    assert len(error.splitlines()) == 1
    assert not list(in_tmp.iterdir())
