"""Provide the `zoo` command."""

from zoo.cli.entry import main

__all__ = ["main"]
