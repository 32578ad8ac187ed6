"""Print the output of `zoo list`."""

from importlib.resources import files
from typing import Any, Literal, get_args, get_origin

import torch

from zoo.cli.tune import default_device
from zoo.mixers.registry import MIXERS
from zoo.models import Backbone, Block
from zoo.ops.dispatch import hardware, table
from zoo.ops.dispatch.backends import why_no_numba
from zoo.ops.dispatch.op import BackendName
from zoo.settings import presets
from zoo.settings.options import Parameters, mixer_parameters, model_parameters, task_parameters
from zoo.settings.schema import ModelOptions, TrainerOptions
from zoo.tasks import TASKS
from zoo.utils.errors import InputError, unknown
from zoo.utils.formatting import show_table
from zoo.utils.registry import descriptions_of, parameters_of
from zoo.utils.words import as_typed, as_words

PRESET_GROUPS = ("model", "trainer", "suite")


def show_catalogue() -> None:
    for registry in (MIXERS, TASKS):
        print(f"{registry.kind}s")
        show_table((name, registry.summary(name)) for name in registry.names())
        print()
    _show_backends()
    for group in ("model", "trainer"):
        print(f"{group} presets: {', '.join(presets.preset_names(group))}")
    print(f"suites: {', '.join(presets.preset_names('suite'))}")
    print("\nFor options and their defaults: zoo list NAME, zoo list model, zoo list trainer")


def _show_backends() -> None:
    device = default_device()
    obstacle = hardware.why_unavailable(device)
    on_a_cpu = "torch." if why_no_numba() else "numba."
    on_a_gpu = "torch." if obstacle else _trials(device)
    backends = {
        "auto": "The default. Here: " + (on_a_gpu if hardware.is_cuda(device) else on_a_cpu),
        "numba": "CPU kernels." + (f" Unavailable: {why_no_numba()}." if why_no_numba() else ""),
        "torch": "Plain torch, on any device.",
        "triton": "GPU kernels." + (f" Unavailable: {obstacle}." if obstacle else ""),
        "flash-attn": "The library of that name, for attention with padding or a window. It is an extra.",
        "torch-fftconv": "The library of that name, for long convolutions. It cannot serve Orchid.",
        "reference": "Short, slow forms that are written to be read.",
    }
    print("backends (mixer.backend)")
    show_table((name, backends.get(name, "")) for name in get_args(BackendName))
    print()


def _trials(device: torch.device) -> str:
    try:
        entries = table.read(device)
    except InputError as error:
        return str(error)
    wins = sum(entry["backend"] != "torch" for entry in entries.values())
    return f"each kernel is checked and timed at its first use, and won {wins} of {len(entries)} cases so far."


def show_options(name: str) -> None:
    presets_by_name = {one: group for group in PRESET_GROUPS for one in presets.preset_names(group)}
    if name == "model":
        print("model (a task's preset may change these defaults)")
        show_table(
            _rows(
                name,
                model_parameters(),
                {},
                descriptions_of(Block) | descriptions_of(Backbone) | descriptions_of(ModelOptions),
            )
        )
    elif name == "trainer":
        print("trainer (a task's preset may change these defaults)")
        show_table(_rows(name, parameters_of(TrainerOptions), {}, descriptions_of(TrainerOptions)))
    elif name in MIXERS:
        print(f"mixer={name}: {MIXERS.summary(name)}")
        parameters = {option: p for option, p in mixer_parameters(name).items() if option != "seq_len"}
        show_table(_rows("mixer", parameters, presets.compose(mixer=name)["mixer"], descriptions_of(MIXERS[name])))
    elif name in TASKS:
        print(f"task={name}: {TASKS.summary(name)}")
        preset = presets.compose(task=name, model=None, trainer=None)
        rows = _rows("task", task_parameters(name), preset.pop("task"), descriptions_of(TASKS[name]))
        show_table([*rows, *((word, "") for word in as_words(preset))])
    elif name in presets_by_name:
        file = files("zoo.configs").joinpath(presets_by_name[name], f"{name}.yaml")
        print(f"{presets_by_name[name]}={name}", file.read_text("utf-8"), sep="\n")
    else:
        raise unknown("name", name, [*MIXERS.names(), *TASKS.names(), *presets_by_name, "model", "trainer"])


def _rows(
    section: str, parameters: Parameters, preset: dict[str, Any], descriptions: dict[str, str]
) -> list[tuple[str, str]]:
    """Return a row for each option, with its default and its meaning."""
    rows = []
    for option, parameter in parameters.items():
        value, description = preset.get(option, parameter.default), descriptions.get(option, "")
        choices = get_args(parameter.annotation) if get_origin(parameter.annotation) is Literal else ()
        if any(f"`{choice}`" not in description for choice in choices):
            description += f" ({' | '.join(map(str, choices))})"
        if option in preset and parameter.default not in (parameter.empty, value):
            description += f" From a preset; the constructor has {as_typed(parameter.default)}."
        text = description.replace("`", "").replace("None", "null").strip()
        rows.append((f"{section}.{option}={'VALUE' if value is parameter.empty else as_typed(value)}", text))
    return rows
