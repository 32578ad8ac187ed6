"""Look up constructors by name, and list the options that a constructor takes."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar

from zoo.utils.errors import InputError, unknown

Product = TypeVar("Product")
Constructor = TypeVar("Constructor", bound=Callable[..., Any])


class Registry(Generic[Product]):
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._constructors: dict[str, Callable[..., Product]] = {}

    def register(self, name: str) -> Callable[[Constructor], Constructor]:
        if not isinstance(name, str) or not name.replace("-", "_").isidentifier():
            raise InputError(
                f'Name the {self.kind} with letters, digits, "_" or "-", as in '
                f'@register_{self.kind}("my_{self.kind}"); got {name!r}.'
            )

        def add(constructor: Constructor) -> Constructor:
            # A notebook cell or a plugin that runs again may replace its own entry, but no other.
            if name in self and _origin(self[name]) != _origin(constructor):
                raise InputError(f"A {self.kind} named {name!r} exists already. Choose another name.")
            self._constructors[name] = constructor
            return constructor

        return add

    def names(self) -> list[str]:
        return sorted(self._constructors)

    def is_built_in(self, name: str) -> bool:
        return _origin(self[name])[0].startswith("zoo.")

    def summary(self, name: str) -> str:
        return (self[name].__doc__ or "").strip().partition("\n")[0]

    def create(self, name: str, /, **options: Any) -> Product:
        check_options(f"{name} option", options, parameters_of(self[name]))
        return self[name](**options)

    def __contains__(self, name: str) -> bool:
        return name in self._constructors

    def __getitem__(self, name: str) -> Callable[..., Product]:
        if name not in self:
            own = f"To use your own {self.kind}, add @zoo.register_{self.kind} to it and name its file in plugins=."
            raise InputError(f"{unknown(self.kind, name, self._constructors)} {own}")
        return self._constructors[name]


def parameters_of(constructor: Callable[..., Any], *, inherited: bool = True) -> dict[str, inspect.Parameter]:
    """Return a constructor's named parameters, with those of its base classes where `**kwargs` passes options on."""
    if not inspect.isclass(constructor):
        signatures = [_signature(constructor)]
    else:
        own = [vars(cls)["__init__"] for cls in constructor.__mro__[:-1] if "__init__" in vars(cls)]
        signatures = [_signature(partial(init, None)) for init in own]
    by_name: dict[str, inspect.Parameter] = {}
    for signature in signatures:
        parameters = signature.parameters.values()
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                by_name.setdefault(parameter.name, parameter)
        if not inherited or not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            break
    return by_name


def descriptions_of(constructor: Callable[..., Any]) -> dict[str, str]:
    """Return what the docstrings of a constructor, and of its base classes, say about each argument."""
    import docstring_parser  # imported late, so that using a layer needs only torch

    owners = [constructor]
    if inspect.isclass(constructor):
        owners = [owner for cls in constructor.__mro__[:-1] for owner in (cls, vars(cls).get("__init__")) if owner]
    arguments = [argument for owner in owners for argument in docstring_parser.parse(owner.__doc__ or "").params]
    return {argument.arg_name: " ".join((argument.description or "").split()) for argument in reversed(arguments)}


def check_options(kind: str, given: Iterable[str], known: Iterable[str]) -> None:
    for option in given:
        if option not in known:
            raise unknown(kind, option, known)


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function, eval_str=True)
    except NameError:  # an annotation imported only for type checkers
        return inspect.signature(function)


def _origin(constructor: Callable[..., Any]) -> tuple[str, str]:
    target = constructor.func if isinstance(constructor, partial) else constructor
    return target.__module__, target.__qualname__
