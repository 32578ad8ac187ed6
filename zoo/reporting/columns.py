"""Choose the title and the scale of a column of results, for a figure or a table."""

from zoo.scoring.metrics import METRICS

TITLES = {
    "state_bytes": "state (bytes)",
    "params": "parameters",
    "short_conv": "short conv.",
    "ess": "ESS per channel",
    "total_ess": "total ESS",
    "tss": "TSS per channel",
    "tokens_per_second": "training tokens per second",
    "peak_mib": "peak memory (MiB)",
    "trainer.lr": "learning rate",
    "micro_f1": "micro-F1",
    "rmse": "RMSE",
}


def is_share(column: str) -> bool:
    """Test whether the column is a score from 0 to 1, which is shown in percent."""
    name = column.removeprefix("validation.").partition("@")[0]
    return name.startswith("accuracy") or (name in METRICS and METRICS[name].is_share)


def title(column: str) -> str:
    name, _, length = column.removeprefix("validation.").partition("@")
    split = "validation " if column.startswith("validation.") else "test " if name in METRICS else ""
    words = split + TITLES.get(name, name.rpartition(".")[2].replace("_", " "))
    return words + (f" at length {int(length):,}" if length.isdigit() else "") + (" (%)" if is_share(column) else "")


def scale(column: str) -> int:
    return 100 if is_share(column) else 1
