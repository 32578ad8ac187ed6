"""Load users' own Python files, which register mixers and tasks."""

import ast
import hashlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zoo.utils.errors import InputError
from zoo.utils.io import read_text, user_path

PathLike = str | os.PathLike[str]
Plugins = PathLike | Sequence[PathLike]


class Plugin(NamedTuple):
    path: str
    sha256: str  # of its code, without comments, docstrings and layout


SOURCE_DIGESTS: dict[str, str] = {}  # of the whole text of each plugin that was loaded, by the digest of its code


def load_plugins(plugins: Plugins | None) -> list[Plugin]:
    """Run each file, and return the records that a run keeps of them."""
    listed = [plugins] if isinstance(plugins, str | os.PathLike) else plugins or []
    return [_load(path) for path in dict.fromkeys(user_path(file).resolve() for file in listed)]


def _load(path: Path) -> Plugin:
    source = read_text(path)
    name = f"zoo_plugin_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or path.suffix != ".py":
        raise InputError(f"The plugin {path} must be a .py file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # a plugin may import its neighbours
        sys.path.append(str(path.parent))
    try:
        # From the source that was hashed, never from cached bytecode.
        exec(compile(source, str(path), "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"The plugin {path} failed{where}: {type(error).__name__}: {error}") from error
    plugin = Plugin(str(path), hashlib.sha256(_code_of(source).encode()).hexdigest())
    SOURCE_DIGESTS[plugin.sha256] = hashlib.sha256(source.encode()).hexdigest()
    return plugin


def _code_of(source: str) -> str:
    return repr(_as_lists(ast.parse(source)))


def _as_lists(node: Any) -> Any:
    """Return a syntax tree without docstrings. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [_as_lists(item) for item in node if not _is_prose(item)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.JoinedStr):  # some versions add empty texts to an f-string
        node.values = [part for part in node.values if getattr(part, "value", None) != ""]
    return [
        type(node).__name__,
        *((name, _as_lists(own)) for name, own in ast.iter_fields(node) if own not in (None, [])),
    ]


def _is_prose(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
