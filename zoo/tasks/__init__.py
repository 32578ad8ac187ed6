"""A task gives a model its data, encoder and head, loss and metric. Only what `zoo` exports is public."""

from zoo.tasks import cifar10, classify, match, speech, tag, text  # noqa: F401 (to register them)
from zoo.tasks.base import TASKS, Task, register_task
from zoo.tasks.synthetic import SyntheticTask

__all__ = ["TASKS", "SyntheticTask", "Task", "register_task"]
