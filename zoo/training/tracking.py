"""TensorBoard, as an option."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from zoo.errors import InputError


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("trainer.tensorboard needs TensorBoard. Run: pip install tensorboard")


class TensorBoard:
    def __init__(self, run: Path, history: list[dict[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Events of a killed attempt may lie past its checkpoint, so the curves are laid down anew.
        self.writer = SummaryWriter(str(run / "tensorboard"), purge_step=0)
        for row in history:
            self.log(row)

    def log(self, row: Mapping[str, Any]) -> None:
        self.writer.add_scalar("lr", row["lr"], row["step"])
        for split in ("train", "validation"):
            for metric, value in row[split].items():
                self.writer.add_scalar(f"{split}/{metric}", value, row["step"])
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
