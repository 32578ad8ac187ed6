"""Define the errors that the user can fix, and the checks that raise them."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any, get_args

from zoo.utils.words import as_words


class InputError(ValueError):
    """An InputError reports a bad option, name or file. The command line prints the message without a traceback."""


class MissingOptionError(InputError):
    """The data can be read in several ways, so the user must choose one.

    The command line also prints the command with `options` added.
    """

    def __init__(self, cause: str, options: Mapping[str, Any]) -> None:
        super().__init__(cause, options)
        self.cause, self.options = cause, options

    def __str__(self) -> str:
        return f"{self.cause} Add {' '.join(as_words(self.options))}"


class EncodingError(InputError):
    """A file's bytes are not text in the encoding that they were read with."""


class TooLargeError(InputError):
    """The work was refused because it would not fit in memory."""


def is_out_of_memory(error: BaseException) -> bool:
    from_torch = isinstance(error, RuntimeError) and any(s in str(error) for s in ("out of memory", "allocate memory"))
    return from_torch or isinstance(error, MemoryError | TooLargeError)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a name that is not among `known`. It suggests the nearest name, and lists them all."""
    names = sorted(set(known))
    section, dot, _ = str(name).lower().rpartition(".")  # a shared prefix must not make two names look alike
    by_option = {one.removeprefix(section + dot): one for one in names}
    nearest = get_close_matches(str(name).lower().removeprefix(section + dot), by_option, n=1)
    hint = f" Did you mean {by_option[nearest[0]]!r}?" if nearest else ""
    choices = f"Choose from: {', '.join(names)}." if names else "There are none."
    return InputError(f"Unknown {kind} {name!r}.{hint} {choices}")


def needs_extra(what: str, extra: str) -> InputError:
    return InputError(f"{what} needs an extra: pip install 'mixer-zoo[{extra}]'")


def check_choice(option: str, value: object, literal: Any) -> None:
    if value not in get_args(literal):
        raise unknown(option, value, get_args(literal))


def check_positive(**options: float | None) -> None:
    """Refuse an option that is not above 0. None passes: it stands for a default."""
    for option, value in options.items():
        if value is not None and not value > 0:
            raise InputError(f"{option} must be positive, not {value}.")


def check_divides(divisor_name: str, divisor: int, total_name: str, total: int) -> None:
    if total % divisor:
        raise InputError(f"{divisor_name} ({divisor}) must divide {total_name} ({total}).")
