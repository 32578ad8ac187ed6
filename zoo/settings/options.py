"""Check options against a constructor's signature, which also supplies their defaults."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ConfigDict, PositiveInt, TypeAdapter, ValidationError

from zoo.mixers.registry import MIXERS
from zoo.models import Backbone, Block
from zoo.tasks import TASKS, SyntheticTask
from zoo.utils.errors import InputError, unknown
from zoo.utils.io import user_path
from zoo.utils.registry import check_options, parameters_of

Parameters = Mapping[str, inspect.Parameter]
CONVERSION = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)


def mixer_parameters(name: str) -> Parameters:
    return _without(MIXERS[name], "dim")


def task_parameters(name: str) -> Parameters:
    parameters = parameters_of(TASKS[name])
    if getattr(TASKS[name], "__init__", None) is SyntheticTask.__init__:
        return parameters
    for inherited, parameter in parameters_of(SyntheticTask).items():
        if parameters.get(inherited) == parameter and parameter.default is parameter.empty:
            del parameters[inherited]  # a subclass supplies `vocab` and `seq_len` itself
    return parameters


def model_parameters() -> Parameters:
    size = inspect.Parameter("parameters", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=PositiveInt | None)
    return {**_without(Backbone, "mixer", "seq_len", "causal"), **_without(Block, "mixer"), "parameters": size}


def complete(section: str, parameters: Parameters, given: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the `given` options to their annotated types, and add the defaults that a config file can hold."""
    prefix = section and f"{section}."
    check_options("option", [prefix + name for name in given], [prefix + name for name in parameters])
    options = {}
    for name, parameter in parameters.items():
        if name in given:
            options[name] = convert(prefix + name, given[name], parameter.annotation)
        elif parameter.default is parameter.empty:
            raise InputError(f"{prefix}{name} has no default. Add {prefix}{name}=VALUE.")
        elif _is_storable(parameter.default):
            options[name] = parameter.default
    return options


def convert(key: str, value: Any, annotation: Any) -> Any:
    converted = value
    if annotation == tuple[str, ...] and isinstance(value, str):
        value = [value]
    if annotation is not inspect.Parameter.empty and not isinstance(annotation, str):
        if get_origin(annotation) is Literal and isinstance(value, str) and value not in get_args(annotation):
            raise unknown(key, value, map(str, get_args(annotation)))
        try:
            converted = TypeAdapter(tuple[annotation], config=CONVERSION).validate_python((value,))[0]
        except ValidationError as error:
            reason = error.errors()[0]["msg"].replace("Input should", "It should").partition(", unable to")[0]
            raise InputError(f"{key} cannot be {value!r}. {reason}.") from None
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise InputError(
            f"{key} cannot be {str(value).lower()}. It is not a switch: give it a value, such as a number or a name."
        )
    if not _is_storable(converted):
        raise InputError(f"{key} cannot be {value!r}. A run stores only numbers, text, and lists of them.")
    return user_path(converted).resolve() if isinstance(converted, Path) else converted


def _without(constructor: Callable[..., Any], *names: str) -> Parameters:
    return {name: parameter for name, parameter in parameters_of(constructor).items() if name not in names}


def _is_storable(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_storable, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_storable, value))
    return value is None or isinstance(value, str | int | float | Path)
