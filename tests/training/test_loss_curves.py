"""A change to the ops or the loop must leave training as it was, to round-off.

To record a new mixer's curve, or one that is meant to move: python -m tests.training.test_loss_curves NAME...
"""

import json
import sys
import tempfile
from pathlib import Path

import pytest

import zoo

RECORDED = Path(__file__).with_name("loss_curves.json")
SETTINGS = {
    "task": {"name": "recall", "length": 68, "validation_examples": 16, "test_examples": 16},
    "model": {"dim": 16},
    "trainer": {"max_steps": 12, "eval_every": 3, "batch_size": 8, "lr": 2e-3, "device": "cpu", "quiet": True},
}


def loss_curve(mixer, folder):
    run = zoo.train(mixer=mixer, out=Path(folder, mixer), **SETTINGS).path
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [row[split]["loss"] for row in rows for split in ("train", "validation")]


@pytest.mark.parametrize("mixer", zoo.list_mixers())
def test_the_loss_curve_is_the_recorded_one(mixer, tmp_path):
    assert loss_curve(mixer, tmp_path) == pytest.approx(json.loads(RECORDED.read_text())[mixer], rel=1e-4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        curves = json.loads(RECORDED.read_text()) | {mixer: loss_curve(mixer, scratch) for mixer in sys.argv[1:]}
    lines = [f' "{mixer}": {json.dumps(curve)}' for mixer, curve in sorted(curves.items())]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
