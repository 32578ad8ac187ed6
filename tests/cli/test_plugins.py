import re
import shlex

import pytest

import zoo
from tests.helpers import ROOT, TINY, words

pytestmark = pytest.mark.usefixtures("own_registries")


def example(page):
    """The first Python block of a page, and the words of the first command."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.search(r"```python\n(.*?)```", text, re.S)[1], shlex.split(re.search(r"^zoo (.*)", text, re.M)[1])


def test_the_docs_own_mixer_opens_only_when_named(zoo_command, in_tmp, own_registries):
    code, command = example("own-mixer.md")
    (in_tmp / "my_mixer.py").write_text(code, encoding="utf-8")
    command = [word for word in command if not word.startswith(("out=", "trainer."))] + [*words(TINY), "out=run"]
    assert "Training min_gru" in zoo_command(*command)[1]

    own_registries()
    status, _, error = zoo_command("eval", "run")
    assert (status, "min_gru" in zoo.list_mixers()) == (2, False)
    assert f"plugins=[{in_tmp / 'my_mixer.py'}]" in error
    assert zoo_command("eval", "run", "plugins=[my_mixer.py]")[0] == 0
    assert zoo.load("run").backbone.blocks[0].mixer.out_proj.in_features == 4 * 16

    (in_tmp / "my_mixer.py").write_bytes(f'"""Notes."""\n{code}\n# more\n'.replace("\n", "\r\n").encode("utf-8-sig"))
    assert "finished already" in zoo_command(*command)[1]
    (in_tmp / "my_mixer.py").write_text(code.replace("-gate", "-2 * gate"), encoding="utf-8")
    assert "the plugins' code differs" in zoo_command(*command)[2]


def test_the_tutorial_goes_from_a_file_to_the_figure(zoo_command, in_tmp):
    page = (ROOT / "docs/own-mixer.md").read_text(encoding="utf-8")
    for name, language in (("my_mixer.py", "python"), ("compare.yaml", "yaml")):
        (in_tmp / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.S)[1], encoding="utf-8")
    tiny = {
        "train": words(TINY),
        "audit": ["seconds=0.1"],
        "leaderboard": ["trainer.max_steps=2", "seeds=[0]", "trainer.eval_examples=8", "trainer.batch_size=2"],
    }
    for line in re.findall(r"^zoo (.*)", page, re.M):
        command = shlex.split(line.replace("trainer.max_steps=300", ""))
        status, printed, errors = zoo_command(*command, *tiny.get(command[0], []))
        assert (status, errors) == (0, ""), printed
    runs = zoo.results("compare")
    assert runs.groupby("mixer").state_bytes.nunique().to_dict() == dict.fromkeys(runs.mixer, 3)
    assert (runs.params - 40000).abs().max() < 100
    # Two layers, each with `expand * dim` numbers and two past inputs of the short convolution.
    assert list(runs.state_bytes[runs.mixer == "min_gru"]) == [2 * 4 * 32 * (expand + 2) for expand in (1, 2, 4)]
    assert {file.name for file in (in_tmp / "figure").iterdir()} == {
        "figure.pdf",
        "figure.png",
        "runs.csv",
        "table.tex",
    }


@pytest.mark.parametrize(
    ("right", "slip", "message"),
    [
        ("F.logsigmoid(-gate)", "torch.sigmoid(-gate)", "log_decay of min_gru is above 0"),
        ("[..., 0].mT))", ".reshape(len(x), x.shape[1], -1)))", "depend on later tokens"),
    ],
)
def test_a_slip_in_realize_is_refused_before_training(zoo_command, in_tmp, right, slip, message):
    (in_tmp / "mine.py").write_text(example("own-mixer.md")[0].replace(right, slip), encoding="utf-8")
    status, _, error = zoo_command("train", "mixer=min_gru", "plugins=mine.py", *words(TINY))
    assert (status, message in error) == (2, True)


def test_a_run_that_knows_its_plugin_by_the_whole_text_is_not_trained_again(zoo_command, in_tmp, monkeypatch):
    (in_tmp / "my_mixer.py").write_text(example("own-mixer.md")[0], encoding="utf-8")
    commands = [
        ["train", "mixer=min_gru", *words(TINY), "plugins=my_mixer.py"],
        ["leaderboard", "suite=smoke", "mixers=[min_gru]", "seeds=[0]", "trainer.max_steps=2", "plugins=my_mixer.py"],
    ]
    with monkeypatch.context() as as_released:
        as_released.setattr("zoo.settings.plugins._code_of", lambda source: source)
        as_released.setattr("zoo.settings.plugins.SOURCE_DIGESTS", {})
        assert [zoo_command(*command)[0] for command in commands] == [0, 0]
    runs = sorted(in_tmp.rglob("config.yaml"))
    assert [zoo_command(*command)[0] for command in commands] == [0, 0]
    assert sorted(in_tmp.rglob("config.yaml")) == runs
    assert zoo_command("eval", runs[-1].parent, "plugins=my_mixer.py")[::2] == (0, "")


def test_the_docs_own_task_is_learned(zoo_command, in_tmp):
    code, command = example("own-task.md")
    (in_tmp / "my_task.py").write_text(code, encoding="utf-8")
    status, printed, _ = zoo_command(*command, "task.length=8", "model.dim=32")
    assert status == 0
    assert "Reached the target" in printed


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import zoo\n1 / 0", "failed at line 2: ZeroDivisionError"),
        ("def broken(:", "SyntaxError"),
        ("import zoo\nzoo.register_mixer('mine')(lambda dim, seq_len: None)", "must be an instance of zoo.Mixer"),
        ("import zoo\nzoo.register_mixer('mine')(lambda width: None)", "must take dim and seq_len"),
        (
            "import zoo\n@zoo.register_mixer('mine')\nclass M(zoo.Mixer):\n  forward = lambda _, x: x[0]",
            "M must return the shape of its input",
        ),
    ],
)
def test_a_broken_plugin_is_named(zoo_command, in_tmp, source, message):
    (in_tmp / "mon modèle.py").write_text(source)
    status, _, error = zoo_command("train", "mixer=mine", "plugins=[mon modèle.py]", *words(TINY))
    assert status == 2
    assert message in error
    assert not (in_tmp / "runs").exists()
