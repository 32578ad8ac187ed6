"""Each tutorial is followed as it is written, but with few steps and a tiny model."""

import re
import shlex
from pathlib import Path

import pytest

from tests.pretrained.conftest import files, pretrained  # noqa: F401 (fixtures)
from tests.tagging.conftest import genome  # noqa: F401 (a fixture)
from tests.test_docs import TUTORIALS

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"(?:[Ss]ave this[^`]*`([\w.]+)`.*?)?```(\w+)\n(.*?)```", re.S)
TINY = {
    "train": ["trainer.max_steps=2", "trainer.eval_examples=8"],
    "leaderboard": ["trainer.max_steps=2", "trainer.eval_examples=8", "trainer.batch_size=2", "seeds=[0]"],
    "convert": ["trainer.max_steps=2", "task.length=16"],
    "distill": ["trainer.max_steps=3"],
    "audit": ["seconds=0.1"],
    "truncate": ["examples=8"],
}
# `zoo truncate` refuses a run that is still at guessing, so this tutorial learns an easier task.
EASY_RECALL = ["task.pairs=2", "task.length=8", "task.vocab=16", "trainer.max_steps=150", "trainer.eval_examples=200"]


@pytest.fixture
def hub_model(in_tmp, genome, pretrained, files):  # noqa: F811
    """Write the files that the tutorials ask their reader for, and return a stand-in for the model on the Hub."""
    texts = [line.split(",")[::2] for line in (files / "pairs.csv").read_text().splitlines()[1:]]
    Path("train.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for text, label in texts))
    Path("new.csv").write_text("text\nw0 w7 .\n")
    for name, source in (("genome.fa", genome.fasta), ("genes.gff", genome.gff), ("text.txt", files / "text.txt")):
        Path(name).write_bytes(source.read_bytes())
    return pretrained("bert")


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.name)
def test_a_tutorial_works(page, hub_model, zoo_command, own_registries):
    tiny = TINY | ({"train": EASY_RECALL, "truncate": []} if page.stem == "recurrences" else {})
    commands = 0
    for file, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if file:
            Path(file).write_text(code, encoding="utf-8")
        elif language != "sh":
            exec(code, {"__name__": "tutorial"})
        for line in re.sub(r"hf:\S+", hub_model, code).replace("\\\n", "").splitlines() if language == "sh" else ():
            name, *words = shlex.split(line)[1:]
            by_key = {word.partition("=")[0]: word for word in (*words, *tiny.get(name, []))}
            status, printed, errors = zoo_command(name, *by_key.values())
            assert status == 0, (line, printed, errors)
            assert Path(by_key.get("out", "out=.").removeprefix("out=")).exists()
            commands += 1
    assert commands
