"""Turn the settings of `zoo bench` into the mixers and the sizes to time."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import torch
from pydantic import PositiveFloat, PositiveInt

from zoo.mixers import Mixer, create_mixer, registry
from zoo.models.backbone import as_specs
from zoo.runs.devices import start_accelerator
from zoo.settings.options import complete
from zoo.settings.plugins import load_plugins
from zoo.settings.resolve import resolve
from zoo.settings.schema import Spec
from zoo.utils.errors import InputError
from zoo.utils.io import user_path
from zoo.utils.registry import check_options, parameters_of
from zoo.utils.seeding import global_seed
from zoo.utils.words import as_words

Phase = Literal["training", "prompt", "decoding"]

MIXERS = ("orchid", "hyena", "m2", "gla", "mamba", "attention")
TRAIN_KEYS = ("plugins", "model.dim", "trainer.device", "trainer.precision")  # beside mixer.OPTION
DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # by accelerate's names


@dataclass(frozen=True, kw_only=True)
class Options:
    """An Options holds the keys of `zoo bench` that `zoo train` does not have. `zoo bench --help` describes them."""

    lengths: tuple[PositiveInt, ...] = (256, 1024, 4096)
    phases: tuple[Phase, ...] = get_args(Phase)
    batch_size: PositiveInt = 1
    tokens: PositiveInt | None = None
    seconds: PositiveFloat = 3.0
    max_seconds: PositiveFloat = 10.0

    def batch_at(self, length: int) -> int:
        """Return the number of sequences in a batch of this length."""
        return self.batch_size if self.tokens is None else max(self.tokens // length, 1)


class Contender(NamedTuple):
    """A Contender is a mixer to time, with its options and its label in the table and the figure."""

    label: str
    spec: Spec
    has_own_seq_len: bool  # whether the user set seq_len, so that the timed length does not replace it

    def build(self, dim: int, length: int, **changes: Any) -> Mixer:
        """Create the mixer for inputs of this length, with the same weights each time."""
        options = {**self.spec.options, **({} if self.has_own_seq_len else {"seq_len": length}), **changes}
        with global_seed(0, "bench"):
            return create_mixer(self.spec.name, dim=dim, **options)


class Plan(NamedTuple):
    """A Plan says what one `zoo bench` command measures, on which device, and where the results go."""

    contenders: list[Contender]
    options: Options
    dim: int
    device: torch.device
    dtype: torch.dtype  # of autocast
    out: Path


def plan_from(settings: Mapping[str, Any]) -> Plan:
    """Check the settings, and return the plan. Mixers get the presets and take the options of `zoo train`."""
    own_keys = parameters_of(Options)
    shared = {key: value for key, value in settings.items() if key.startswith("mixer.") or key in TRAIN_KEYS}
    check_options("key", settings, [*own_keys, *TRAIN_KEYS, *shared, "mixers", "out"])
    options = _options({key: value for key, value in settings.items() if key in own_keys})
    if settings.get("mixers") == []:
        raise InputError("mixers is empty. Name at least one, as in mixers=[orchid,attention].")
    load_plugins(settings.get("plugins"))
    own = (
        [name for name in registry.MIXERS.names() if not registry.MIXERS.is_built_in(name)]
        if settings.get("plugins")
        else []
    )
    entries = as_specs(settings.get("mixers", [*own, *MIXERS]))
    config = resolve({"mixer": entries, "trainer.device": "cuda" if torch.cuda.is_available() else "cpu"} | shared)
    if config.trainer.device == "mps":
        raise InputError("zoo bench times a CPU or a CUDA device, and not mps. Use trainer.device=cpu.")
    accelerator = start_accelerator(config.trainer)
    contenders = [_contender(entry, spec, shared) for entry, spec in zip(entries, config.mixers, strict=True)]
    _check_contenders(contenders, config.model.dim, options.lengths[0])
    if "out" not in settings:
        raise InputError("Name a folder for the table and the figure, as in: zoo bench out=bench")
    if (out := user_path(settings["out"])).is_file():
        raise InputError(f"out={out} is a file. Name a folder.")
    return Plan(contenders, options, config.model.dim, accelerator.device, DTYPES[accelerator.mixed_precision], out)


def _options(given: dict[str, Any]) -> Options:
    if {"batch_size", "tokens"} <= given.keys():
        raise InputError("tokens sets the batch size at each length. Give only one of tokens and batch_size.")
    for key in given.keys() & {"lengths", "phases"}:
        given[key] = given[key] if isinstance(given[key], list) else [given[key]]
        if not given[key]:
            raise InputError(f"{key} is empty. Name at least one, or leave it out.")
    options = complete("", parameters_of(Options), given)
    options["lengths"] = tuple(sorted(set(options["lengths"])))
    options["phases"] = tuple(phase for phase in get_args(Phase) if phase in options["phases"])
    return Options(**options)


def _contender(entry: Mapping[str, Any], spec: Spec, shared: Mapping[str, Any]) -> Contender:
    own = {key: value for key, value in entry.items() if key != "name"}
    has_own_seq_len = "seq_len" in own or bool({"mixer.seq_len", f"mixer.{spec.name}.seq_len"} & shared.keys())
    return Contender(" ".join([spec.name, *as_words(own)]), spec, has_own_seq_len)


def _check_contenders(contenders: list[Contender], dim: int, length: int) -> None:
    labels = [contender.label for contender in contenders]
    for contender in contenders:
        if labels.count(contender.label) > 1:
            example = "mixers=[gla,{name:gla,state_size:64}]"
            raise InputError(f"mixers names {contender.label} twice. Give one its own options, as in '{example}'.")
        try:
            contender.build(dim, length)
        except InputError as error:
            raise InputError(f"{contender.label}: {error}") from error
        except Exception:  # the fault is not in the options, so the mixer's rows report it and the others go on
            pass
