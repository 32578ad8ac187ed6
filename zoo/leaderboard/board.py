"""Read and change `leaderboard.json`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
from pydantic import BaseModel, ValidationError

from zoo.leaderboard.records import FORMAT, About, Board
from zoo.utils.errors import InputError
from zoo.utils.io import read_text, write_atomically

DATA = "leaderboard.json"


class _Header(BaseModel):
    format: int


def read_board(folder: Path) -> Board:
    path = folder / DATA
    if not path.exists():
        return Board(format=FORMAT, suite=About(), cells=[], speeds={}, runs={})
    text = read_text(path)
    try:
        if (stored := _Header.model_validate_json(text).format) > FORMAT:
            raise InputError(f"{path} has format {stored}, and this release reads up to {FORMAT}. Upgrade mixer-zoo.")
        return Board.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = " ".join([".".join(map(str, problem["loc"])), problem["msg"]]).strip()
        fix = "Restore it, or move it away: finished runs are then read from their folders."
        raise InputError(f"{path} is damaged ({cause}). {fix}") from None


@contextmanager
def editing(folder: Path) -> Iterator[Board]:
    """Change the board under a lock, so that no worker or other process loses another's records."""
    with filelock.FileLock(folder / ".lock"):
        board = read_board(folder)
        yield board
        board.format = FORMAT
        write_atomically(folder / DATA, a_line_per_entry(board.dump()))


def rounded(value: Any) -> Any:
    """Round floats to six significant figures, which keeps a file small. NaN and infinities become None."""
    return json.loads(json.dumps(value), parse_float=lambda x: float(f"{float(x):.6g}"), parse_constant=lambda _: None)


def a_line_per_entry(sections: dict[str, Any]) -> str:
    def section(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"\n  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()) + "\n }"
        if isinstance(value, list):
            return "[" + ",".join(f"\n  {json.dumps(item)}" for item in value) + "\n ]"
        return json.dumps(value)

    return "{" + ",".join(f"\n {json.dumps(key)}: {section(value)}" for key, value in sections.items()) + "\n}\n"
