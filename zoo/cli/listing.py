"""The output of `zoo list`."""

from typing import Any, Literal, get_args, get_origin

from zoo.errors import unknown
from zoo.mixers.registry import MIXERS
from zoo.registry import parameters_of
from zoo.tasks import TASKS
from zoo.training import presets
from zoo.training.config import TrainerOptions
from zoo.training.display import as_typed
from zoo.training.options import Parameters, mixer_parameters, model_parameters, task_parameters


def show_catalogue() -> None:
    for registry in (MIXERS, TASKS):
        print(f"{registry.kind}s")
        for name in registry.names():
            print(f"  {name:12} {registry.summary(name)}")
        print()
    for group in ("model", "trainer"):
        print(f"{group} presets: {', '.join(presets.preset_names(group))}")
    print("\nFor options and their defaults: zoo list NAME, zoo list model, zoo list trainer")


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
    else:
        raise unknown("name", name, [*MIXERS.names(), *TASKS.names(), "model", "trainer"])


def _show_section(section: str, parameters: Parameters, preset: dict[str, Any]) -> None:
    for option, parameter in parameters.items():
        value = preset.get(option, parameter.default)
        setting = f"{section}.{option}={'VALUE' if value is parameter.empty else as_typed(value)}"
        choices = get_args(parameter.annotation) if get_origin(parameter.annotation) is Literal else ()
        print(f"  {setting:36} {' | '.join(map(str, choices))}".rstrip())
