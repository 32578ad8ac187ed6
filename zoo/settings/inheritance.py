"""Work out the settings that a run takes over from the run that `init` names."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zoo.data.codecs.tokenizers import read_tokenizer
from zoo.data.schema.schema import ROLES
from zoo.settings.options import mixer_parameters, task_parameters
from zoo.settings.schema import RunConfig, Spec
from zoo.tasks import Task
from zoo.utils.errors import InputError

ENCODER_OPTIONS = ("tokenizer", "ngrams", "size", "patch", "stride")  # inherited even by another task
HOLDING_OUT = ("test_path", "validation_path")  # dropping these silently could train on held-out data
DATA_OPTIONS = (
    "path",
    "dataset",
    "format",
    "encoding",
    "header",
    "classes",
    "reference",
    "annotation",
    "features",
    *ROLES,
    *HOLDING_OUT,
)
FINE_TUNING_LR, AT_DIM, MAX_FINE_TUNING_LR, HEAD_LR = 1.5e-4, 384, 6e-4, 5e-3
FOUND_IN_DATA = ("as_text", "channels_first", "reverse_complement")


class Inherited(NamedTuple):
    mixers: Sequence[Spec]
    model: Mapping[str, Any]
    task: Mapping[str, Any]


class Base(NamedTuple):
    """A Base describes the run that `init` names, from which a new run starts."""

    config: RunConfig
    seq_len: int
    reads_text: bool
    tokenizer: str | None  # the content of its `tokenizer.json`
    is_pretrained: bool = False  # whether it began as a model from the Hub

    def choices(self) -> dict[str, Any]:
        """Return the base's mixers and task, which are the defaults where the user names none."""
        return {"mixer": [spec.name for spec in self.config.mixers], "task": self.config.task.name}

    def inherited(self, mixers: list[str], task: str, given: Mapping[str, Mapping[str, Any]]) -> Inherited:
        """Return the options that pass to a run with these mixers and this task. `given` has the user's own."""
        if self.config.pretrained:
            self._check_transformer_stays(mixers, task, given)
        if "+".join(mixers) != self.config.mixer_name:
            raise InputError(
                f"init names a run of {self.config.mixer_name}, whose mixer stays the same. Leave mixer= out."
            )
        if self.reads_text and "tokenizer" in given["task"]:
            name = given["task"]["tokenizer"]
            if (name and read_tokenizer(name)) != self.tokenizer:
                raise InputError(
                    "The run that init names has another tokenizer, which is fixed. Leave task.tokenizer out."
                )
        if task == "mlm" and "causal" not in given["mixer"] and all(spec.get("causal") for spec in self.config.mixers):
            raise InputError("init names a causal run, and mlm reads both ways. Use task=lm, or add mixer.causal=true.")
        options = dict(self.config.task.options)
        is_other_task, has_other_data = task != self.config.task.name, bool({"path", "dataset"} & set(given["task"]))
        for option in HOLDING_OUT if is_other_task or has_other_data else ():
            if options.get(option) and option in task_parameters(task) and option not in given["task"]:
                fix = f"Add task.{option}= with that path or another, or task.{option}=null to do without it."
                raise InputError(f"The run that init names held data out by task.{option}={options[option]}. {fix}")
        if is_other_task:
            options = {
                key: options[key]
                for key in ENCODER_OPTIONS
                if options.get(key) is not None and key in task_parameters(task)
            }
        elif has_other_data:
            options = {key: value for key, value in options.items() if key not in DATA_OPTIONS + FOUND_IN_DATA}
        elif set(DATA_OPTIONS) & set(given["task"]):
            options.pop("as_text", None)
        if self.is_pretrained and not self.config.pretrained and "token_dropout" in task_parameters(task):
            options.setdefault("token_dropout", 0.0)  # a published model has never seen our mask token
        return Inherited(self.config.mixers, self.config.model.for_backbone(), options)

    def fine_tuning(self, task: str) -> dict[str, Any]:
        """Return the trainer's defaults for a pretrained model. A wider one needs a lower rate."""
        lr = float(f"{min(FINE_TUNING_LR * (AT_DIM / self.config.model.dim) ** 2, MAX_FINE_TUNING_LR):.2g}")
        own = {"batch_size": 8, "max_steps": 300, "eval_every": 100, "eval_examples": 64} if task == "lm" else {}
        return {"lr": lr, "head_lr": None if task == "lm" else HEAD_LR, "weight_decay": 0.01} | own

    def _check_transformer_stays(self, mixers: list[str], task: str, given: Mapping[str, Mapping[str, Any]]) -> None:
        assert self.config.pretrained is not None
        name = self.config.pretrained.name
        if "+".join(mixers) != self.config.mixer_name:
            fix = f"To change it, first run: zoo convert {name} mixer={mixers[0]} text=FILE out=RUN"
            raise InputError(f"The model that init names has the mixer {self.config.mixer_name}. {fix}")
        if fixed := [f"{part}.{key}" for part in ("mixer", "model") for key in given[part] if key != "backend"]:
            raise InputError(f"The model that init names has the shape of {name}. Leave {fixed[0]} out.")
        if task == "match" and "teacher" in given["task"]:
            return
        if task not in (tasks := ["classify", "regress", "tag", *["lm"] * self.config.pretrained.causal]):
            raise InputError(
                f"The model that init names takes only these tasks: {', '.join(tasks)}. Name one, as in task=classify."
            )

    def stretch(self, name: str, task: Task, seq_len: int, given: Mapping[str, Mapping[str, Any]]) -> float:
        """Return `seq_len` over the base's, for the same task if it stretches and no `mixer.seq_len` is set, else 1."""
        is_longer_form = name == self.config.task.name and task.stretches_with_length
        return seq_len / self.seq_len if is_longer_form and "seq_len" not in given["mixer"] else 1


def stretched(mixer: Spec, factor: float) -> Spec:
    """Return a mixer's options for inputs that are `factor` times as long. Only long convolutions have a length."""
    if factor == 1 or "filter_stretch" not in mixer_parameters(mixer.name):
        return mixer
    return mixer.with_options(filter_stretch=mixer.get("filter_stretch", 1) * factor)
