"""`leaderboard.json`: every run's record, which is all that a suite needs to continue, and the cells made of them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from zoo.utils.errors import InputError
from zoo.utils.io import read_text, write_atomically

FORMAT = 1
DATA = "leaderboard.json"
SECTIONS = {"suite": dict, "cells": list, "speeds": dict, "runs": dict}

Board = dict[str, Any]


def read_board(folder: Path) -> Board:
    path = folder / DATA
    if not path.exists():
        return {"format": FORMAT} | {section: kind() for section, kind in SECTIONS.items()}
    text = read_text(path)
    try:
        board = json.loads(text)
        is_later = board["format"] > FORMAT
        if not is_later and all(isinstance(board[section], kind) for section, kind in SECTIONS.items()):
            all(record["status"] for record in board["runs"].values())
            return board
    except (ValueError, LookupError, TypeError):
        is_later = False
    if is_later:
        raise InputError(
            f"{path} has format {board['format']}, and this release reads up to {FORMAT}. Upgrade mixer-zoo."
        )
    raise InputError(f"{path} is damaged. Restore it, or move it away: finished runs are then read from their folders.")


@contextmanager
def editing(folder: Path) -> Iterator[Board]:
    """Workers and other suites' processes take turns, and none loses another's records."""
    with filelock.FileLock(folder / ".lock"):
        board = read_board(folder)
        yield board
        write_atomically(folder / DATA, a_line_per_entry(board))


def a_line_per_entry(board: Board) -> str:
    def section(value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"\n  {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()) + "\n }"
        if isinstance(value, list):
            return "[" + ",".join(f"\n  {json.dumps(item)}" for item in value) + "\n ]"
        return json.dumps(value)

    return "{" + ",".join(f"\n {json.dumps(key)}: {section(value)}" for key, value in board.items()) + "\n}\n"
