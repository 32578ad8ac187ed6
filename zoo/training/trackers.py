"""TensorBoard, as an option."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from zoo.utils.errors import needs_extra


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise needs_extra("trainer.tensorboard", "tensorboard")


class TensorBoard:
    def __init__(self, run: Path, history: list[dict[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Events of a killed attempt may lie past its checkpoint, so the curves are laid down anew.
        self.writer = SummaryWriter(str(run / "tensorboard"), purge_step=0)
        for row in history:
            self.log(row)

    def log(self, row: Mapping[str, Any]) -> None:
        sections = {split: row.get(split, {}) for split in ("train", "validation")}
        sections |= {f"ess/{direction}": row.get("ess", {}).get(direction, {}) for direction in ("forward", "backward")}
        if "lr" in row:
            self.writer.add_scalar("lr", row["lr"], row["step"])
        for section, metrics in sections.items():
            for metric, value in metrics.items():
                self.writer.add_scalar(f"{section}/{metric}", value, row["step"])
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()
