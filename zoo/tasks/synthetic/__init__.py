"""Register the tasks that are drawn from a seed, and need no download."""

from zoo.tasks.synthetic import (  # noqa: F401 (to register them)
    compression,
    fuzzy_recall,
    listops,
    memorization,
    mqar,
    recall,
    selective_copy,
    state_tracking,
)
from zoo.tasks.synthetic.base import SyntheticTask

__all__ = ["SyntheticTask"]
