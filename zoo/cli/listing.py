"""The output of `zoo list`."""

from importlib.resources import files
from typing import Any, Literal, get_args, get_origin

import torch

from zoo.cli.tune import default_device
from zoo.mixers.registry import MIXERS
from zoo.ops.dispatch import hardware, table
from zoo.settings import presets
from zoo.settings.options import Parameters, mixer_parameters, model_parameters, task_parameters
from zoo.settings.schema import TrainerOptions
from zoo.tasks import TASKS
from zoo.utils.errors import InputError, unknown
from zoo.utils.formatting import as_typed
from zoo.utils.registry import parameters_of

PRESET_GROUPS = ("model", "trainer", "suite")


def show_catalogue() -> None:
    for registry in (MIXERS, TASKS):
        print(f"{registry.kind}s")
        for name in registry.names():
            print(f"  {name:14} {registry.summary(name)}")
        print()
    _show_backends()
    for group in ("model", "trainer"):
        print(f"{group} presets: {', '.join(presets.preset_names(group))}")
    print(f"suites: {', '.join(presets.preset_names('suite'))}")
    print("\nFor options and their defaults: zoo list NAME, zoo list model, zoo list trainer")


def _show_backends() -> None:
    device = default_device()
    obstacle = hardware.why_unavailable(device)
    backends = {
        "auto": "The default. Here: " + ("torch." if obstacle or not hardware.is_cuda(device) else _trials(device)),
        "torch": "Plain torch, on any device.",
        "triton": "GPU kernels." + (f" Unavailable: {obstacle}." if obstacle else ""),
        "torch-fftconv": "The library of that name, for long convolutions. It cannot serve Orchid.",
        "reference": "Short, slow forms that are written to be read.",
    }
    print("backends (mixer.backend)")
    for name, summary in backends.items():
        print(f"  {name:14} {summary}")
    print()


def _trials(device: torch.device) -> str:
    try:
        entries = table.read(device)
    except InputError as error:
        return str(error)
    wins = sum(entry["backend"] == "triton" for entry in entries.values())
    return f"each kernel is checked and timed at its first use, and won {wins} of {len(entries)} cases so far."


def show_options(name: str) -> None:
    if name in ("model", "trainer"):
        print(f"{name} (a task's preset may change these defaults)")
        _show_section(name, model_parameters() if name == "model" else parameters_of(TrainerOptions), {})
    elif name in MIXERS:
        print(f"mixer={name}: {MIXERS.summary(name)}")
        parameters = {option: p for option, p in mixer_parameters(name).items() if option != "seq_len"}
        _show_section("mixer", parameters, presets.compose(mixer=name)["mixer"])
    elif name in TASKS:
        print(f"task={name}: {TASKS.summary(name)}")
        preset = presets.compose(task=name, model=None, trainer=None)
        _show_section("task", task_parameters(name), preset.pop("task"))
        for section, options in preset.items():
            for option, value in options.items():
                print(f"  {section}.{option}={as_typed(value)}")
    elif name in (groups := {one: group for group in PRESET_GROUPS for one in presets.preset_names(group)}):
        print(
            f"{groups[name]}={name}\n{files('zoo.configs').joinpath(groups[name], f'{name}.yaml').read_text('utf-8')}"
        )
    else:
        raise unknown("name", name, [*MIXERS.names(), *TASKS.names(), *groups, "model", "trainer"])


def _show_section(section: str, parameters: Parameters, preset: dict[str, Any]) -> None:
    for option, parameter in parameters.items():
        value = preset.get(option, parameter.default)
        setting = f"{section}.{option}={'VALUE' if value is parameter.empty else as_typed(value)}"
        choices = get_args(parameter.annotation) if get_origin(parameter.annotation) is Literal else ()
        print(f"  {setting:36} {' | '.join(map(str, choices))}".rstrip())
