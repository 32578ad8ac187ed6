"""Classify why one run of a sweep or a suite ended early."""

from typing import Literal

from pydantic import BaseModel

from zoo.runs.folder import BusyError
from zoo.sweeps.launcher import KilledError, is_time_limit
from zoo.training.trainer import DivergenceError
from zoo.utils.errors import InputError, first_line, is_out_of_memory


class Failure(BaseModel):
    status: Literal["diverged", "out of memory", "busy", "killed", "failed"]
    message: str  # one line

    def __str__(self) -> str:
        return f"{self.status}: {self.message}"


def classify(error: Exception) -> Failure:
    """Return why a run ended. A scheduler's time limit is raised again, so that the launcher resumes the run."""
    if is_time_limit(error):
        raise error
    message = str(error).strip().partition("\n")[0] if isinstance(error, InputError) else first_line(error)
    if isinstance(error, DivergenceError):
        return Failure(status="diverged", message=message.partition(". ")[0])
    if isinstance(error, KilledError):
        return Failure(status="killed", message=message)
    if isinstance(error, BusyError):
        return Failure(status="busy", message=message)
    return Failure(status="out of memory" if is_out_of_memory(error) else "failed", message=message)
