"""Resolve names such as hf:OWNER/MODEL, and load their files as data. No code from the Hub or a folder is ever run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zoo.utils.errors import InputError, first_line
from zoo.utils.io import read_text, user_path

PREFIX = "hf:"
# For `from_pretrained`. A config may name a kernel on the Hub, and None takes torch's own.
SAFELY = {"trust_remote_code": False, "attn_implementation": None, "experts_implementation": None}


def is_hub_name(name: object) -> bool:
    return isinstance(name, str) and name.startswith(PREFIX)


def absolute(name: str) -> str:
    """Return the name by which the model is found from any folder."""
    folder = user_path(name.removeprefix(PREFIX))
    return f"{PREFIX}{folder.resolve()}" if folder.is_dir() else name


@contextmanager
def loading(name: str) -> Iterator[tuple[Any, str]]:
    """Yield the `transformers` module and the model's location, and turn errors of loading into an `InputError`.

    The library's warnings, such as those on unused heads, and its progress bars are off meanwhile.
    """
    import zoo.hf  # noqa: F401 (it checks the extra, and lets an exported run load)

    # isort: split
    import transformers
    from safetensors import SafetensorError

    name, logging = name.removeprefix(PREFIX), transformers.logging
    if (name.startswith(("/", ".", "~")) or name.count("/") > 1) and not user_path(name).exists():
        raise InputError(f"Could not load {name!r}: the folder does not exist.")
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers, str(user_path(name)) if name.startswith("~") else name
    except InputError:
        raise
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        raise InputError(f"Could not load {name!r} from the Hub or as a folder: {first_line(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def read_config(name: str) -> dict[str, Any]:
    """Return the content of a model's `config.json`."""
    with loading(name) as (transformers, location):
        if (path := transformers.utils.cached_file(location, "config.json")) is None:
            raise InputError(f"{name} has no config.json. Name a model on the Hub, or a folder from save_pretrained.")
        return json.loads(read_text(user_path(path)))
