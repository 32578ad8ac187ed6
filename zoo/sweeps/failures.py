"""Why one run of many ended early."""

from zoo.runs.folder import BusyError
from zoo.sweeps.launcher import KilledError
from zoo.training.trainer import DivergenceError
from zoo.utils.errors import InputError, is_out_of_memory

DIVERGED, OUT_OF_MEMORY, BUSY, KILLED, FAILED = "diverged", "out of memory", "busy", "killed", "failed"


def classify(error: Exception) -> dict[str, str]:
    """A `status` and a one-line `message`."""
    message = str(error).strip().partition("\n")[0]
    if isinstance(error, DivergenceError):
        return {"status": DIVERGED, "message": message.partition(". ")[0]}
    if isinstance(error, KilledError):
        return {"status": KILLED, "message": message}
    status = OUT_OF_MEMORY if is_out_of_memory(error) else BUSY if isinstance(error, BusyError) else FAILED
    return {
        "status": status,
        "message": message if isinstance(error, InputError) else f"{type(error).__name__}: {message}",
    }
