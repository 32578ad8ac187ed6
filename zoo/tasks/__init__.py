"""What a model is trained on: data, encoder and head, loss and metric."""

from zoo.tasks import cifar10, mqar, recall, speech  # noqa: F401 (importing registers them)
from zoo.tasks.base import TASKS, Task, register_task
from zoo.tasks.synthetic import SyntheticTask

__all__ = ["TASKS", "SyntheticTask", "Task", "register_task"]
