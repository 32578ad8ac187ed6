"""The rules that give each column its role. Where they do not decide, the user is asked, once for everything."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from zoo.data.schema.sample import Column, Sample, mostly
from zoo.data.schema.schema import ROLES, USUAL_NAMES, Roles
from zoo.data.sources.names import split_word_in
from zoo.data.sources.rows import UNNAMED, plain_name
from zoo.utils.errors import InputError, MissingOptionError
from zoo.utils.formatting import some_of

MIN_STEPS = 4
ROW_NAMES = re.compile(r"unnamed:?_?[01]|_index_level_0_")  # the nameless first column that pandas and R write
ID_NAME = re.compile(r"(.*[\W_]|.*[a-z](?=I))?(?i:u?u?id)s?|(?i:index|idx|no\.?|nr\.?|#|row|name|accession)")
SPLIT_NAME = re.compile(
    r"(.*_)?(split|fold)(_.*|\d*)|(is_?)?(train|test|val|valid|validation|dev|holdout)(_?set)?|k?fold"
)
GROUP_NAME = re.compile(r"(patient|subject|participant|speaker|user|donor|group|cluster|session)(_?(id|no|name))?")
TIME_NAME = re.compile(r"(.*_)?(date|time|datetime|timestamp)|step|time_?step")
DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4}")


class _Assignment:
    """The roles so far, the columns that have none yet, and the options that would settle each doubt."""

    def __init__(self, sample: Sample, asked: Roles) -> None:
        self.roles = {role: [sample[name].name for name in getattr(asked, role)] for role in ROLES if role != "ignore"}
        self.roles["ignore"] = [sample[name].name if name in sample else name for name in asked.ignore]
        taken = {name for names in self.roles.values() for name in names}
        self.left = [column for column in sample.columns.values() if column.name not in taken]
        self.asked, self.doubts = asked, list[str]()
        self.options: dict[str, list[str]] = {}

    def give(self, role: str, columns: Sequence[Column]) -> None:
        self.roles[role] += [column.name for column in columns]
        given = set(columns)
        self.left = [column for column in self.left if column not in given]

    def ask(self, role: str, columns: Sequence[Column], doubt: str) -> None:
        """Note a doubt, and go on as if the user had answered it in the likeliest way."""
        self.give(role, columns)
        self.doubts.append(doubt)
        before = (
            self.options.get(role, list(self.asked.ignore)) if role == "ignore" else self.roles[role][: -len(columns)]
        )
        self.options[role] = before + [column.name for column in columns]


def assign_roles(sample: Sample, asked: Roles, target_kind: str | None, path_columns: Sequence[Column] = ()) -> Roles:
    """Give each column of the training data its role.

    Args:
        sample: Some of the rows.
        asked: The roles that the user named.
        target_kind: "class" or "number", or None for a task without a target.
        path_columns: `file_name` and `folder_name`, where they differ among the training files.
    """
    if both := set(map(plain_name, asked.input)) & set(map(plain_name, asked.target)):
        raise InputError(f"The column {both.pop()} cannot be both an input and a target.")
    table = _Assignment(sample, asked)
    _give_by_name(table, sample)
    for column in [column for column in table.left if _states_a_split(column)]:
        is_usable = not table.roles["split"] or plain_name(column.name) in ("is_val", "is_dev", "is_validation")
        is_usable &= column.kind != "number" or "fold" not in plain_name(column.name)
        table.ask("split" if is_usable else "ignore", [column], f"{column.name} may state a split (task.split)")
    if target_kind and not table.roles["target"]:
        _give_target(table, sample, target_kind, path_columns)
    _ask_about_groups_and_times(table, sample)
    takes_more_steps = not table.roles["input"] and _give_input(table, sample)
    if table.doubts:
        cause = (
            f"In {sample.name}, {'; '.join(dict.fromkeys(table.doubts))}. Its columns are {some_of(sample.names, 20)}."
        )
        hint = " Several columns go in brackets, and task.ignore dismisses any." if len(sample.names) > 3 else ""
        options = {f"task.{role}": _as_option(role, names) for role, names in table.options.items()}
        raise MissingOptionError(f"{cause}{hint} Check this suggestion.", options)
    table.give("ignore", table.left)
    return Roles(**{role: tuple(names) for role, names in table.roles.items()}, takes_more_steps=takes_more_steps)


def numbered(names: Sequence[str]) -> list[str]:
    """Return the largest family of names such as t1, t2 and t3, in the order of their numbers."""
    families = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"(\D*)(\d{1,9})", plain_name(name)):
            families[match[1]].append((int(match[2]), name))
    largest: list[tuple[int, str]] = max(families.values(), key=len, default=[])
    return [name for _, name in sorted(largest)]


def has_a_role_in_splitting(column: Column) -> bool:
    """Test whether a column holds labels, splits or groups, by which another task would split its table."""
    is_label = plain_name(column.name) in USUAL_NAMES["target"]
    return is_label or _states_a_split(column) or bool(GROUP_NAME.fullmatch(plain_name(column.name)))


def _give_by_name(table: _Assignment, sample: Sample) -> None:
    """Apply the usual names, and what the format itself says: its column of labels, and its column of files."""
    if not table.roles["input"] and len(files := [column for column in table.left if column.kind == "media"]) == 1:
        table.give("input", files)
    for role, usual in USUAL_NAMES.items():
        found = [column for column in table.left if plain_name(column.name) in usual]
        if not table.roles[role] and (len(found) == 1 or role == "split"):
            table.give(role, found)
    if not table.roles["target"]:
        table.give("target", [column for column in table.left if column.name == sample.rows[0].origin.target])
    table.give("ignore", [column for column in table.left if ROW_NAMES.fullmatch(plain_name(column.name))])


def _give_target(table: _Assignment, sample: Sample, kind: str, path_columns: Sequence[Column]) -> None:
    left = [column for column in table.left if column.kind != "empty"]
    in_words = [column for column in path_columns if len({re.sub(r"\d", "", cell) for cell in column.cells}) > 1]
    left += in_words if left or in_words else path_columns  # names that differ only in a number may be shards
    if len(left) == 1 and table.roles["input"] and not ID_NAME.fullmatch(left[0].name):
        table.give("target", left)
        return
    others = [column for column in left if not ID_NAME.fullmatch(column.name) and not _is_a_group(column)]
    if not (left := others or left or [sample[name] for name in table.roles["id"] if sample[name].repeats()]):
        raise InputError(f"{sample.name} has no column for the target, only {some_of(sample.names, 20)}.")
    if kind == "number":
        likeliest = [column for column in left if column.kind == "number"][-1:] or left[-1:]
    else:  # the column with the fewest values, but more than one
        likeliest = [min(left, key=lambda column: _values(column) if _values(column) > 1 else math.inf)]
    table.roles["id"] = [name for name in table.roles["id"] if name != likeliest[0].name]
    table.ask("target", likeliest, "no column is known to be the target")


def _ask_about_groups_and_times(table: _Assignment, sample: Sample) -> None:
    """Ask about the columns by which records belong together, since to ignore them would leak."""
    ids = [sample[name] for name in table.roles["id"] if name not in table.roles["target"]]
    groups = [column for column in ids if column.repeats(within_files=True) and not table.roles["time"]]
    groups += [column for column in table.left if _is_a_group(column)]
    times = [column for column in table.left if _is_a_time(column) and not table.roles["time"]]
    if groups and times and not table.roles["input"]:
        table.roles["id"] = []
        doubt = f"the rows of each {groups[0].name}, in order of {times[0].name}, may be one series"
        table.ask("id", [groups.pop(0)], doubt)
        table.ask("time", [times.pop(0)], doubt)
    if groups and not table.roles["group"]:
        table.ask("group", groups[:1], f"{groups[0].name} may name groups, which must stay in one split")
    if times:
        table.ask("ignore", times, f"{times[0].name} states a time, and a random split would train on later records")


def _give_input(table: _Assignment, sample: Sample) -> bool:
    """Take the one column that is left, or the numbers as a series. Returns whether they are a numbered family."""
    filled = [column for column in table.left if column.kind != "empty"]
    numbers = [column for column in table.left if column.kind in ("number", "empty")]
    if len(filled) == 1 and not table.roles["time"]:
        table.give("input", filled)
        return False
    texts = [column for column in filled if column.kind != "number" and not ID_NAME.fullmatch(column.name)]
    longest = max(
        texts or filled, key=lambda column: len(str(column.cells[:20])) / len(column.cells[:20]), default=None
    )
    if longest is None:
        raise InputError(f"{sample.name} has no column for the input, only {some_of(sample.names, 20)}.")
    family = numbered(
        [column.name for column in table.left if column.kind in ("number", "empty") or column.has_a_number]
    )
    is_family = len(family) >= max(MIN_STEPS, len(numbers) / 2)
    steps = [sample[name] for name in family] if is_family else [c for c in numbers if c.kind == "number"]
    if not is_family or UNNAMED.fullmatch(family[0]):
        steps = [column for column in steps if column.kind in ("number", "empty") and not _is_no_step(column)]
    if len(steps) < (1 if table.roles["time"] else MIN_STEPS) or (
        not is_family and longest.kind in ("dna", "protein", "array")
    ):
        table.ask("input", [longest], "no column is known to be the input")
        return False
    table.give("input", steps)
    if odd := [column for column in table.left if column.kind != "empty"]:
        table.ask("ignore", odd, f"{some_of([column.name for column in odd])} may be no part of the series")
    return is_family and not table.roles["time"]


def _states_a_split(column: Column) -> bool:
    words = (split_word_in(cell) if isinstance(cell, str) and len(cell) < 20 else (None, "") for cell in column.cells)
    has_words = column.kind == "text" and mostly(split and not rest for split, rest in words)
    return has_words or bool(SPLIT_NAME.fullmatch(plain_name(column.name)))


def _is_a_group(column: Column) -> bool:
    is_named = GROUP_NAME.fullmatch(plain_name(column.name)) or ID_NAME.fullmatch(column.name)
    return bool(is_named) and column.repeats(within_files=not GROUP_NAME.fullmatch(plain_name(column.name)))


def _is_a_time(column: Column) -> bool:
    has_dates = column.kind != "empty" and mostly(
        len(text) < 36 and DATE.match(text) for text in map(str, column.cells)
    )
    return has_dates or bool(TIME_NAME.fullmatch(plain_name(column.name)))


def _is_no_step(column: Column) -> bool:
    """Test whether a column of numbers counts the rows, or is named as an id or a label."""
    if ID_NAME.fullmatch(column.name) or re.search("label|class|target", column.name, re.IGNORECASE):
        return True
    first = [str(row[column.name]) for row in column.rows[:200]]
    return len(first) > 3 and all(map(str.isdecimal, first)) and all(int(b) == int(a) + 1 for a, b in pairwise(first))


def _values(column: Column) -> int:
    return len(set(map(str, column.cells)))


def _as_option(role: str, names: Sequence[str]) -> str | list[str]:
    quoted = [name if re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII) else repr(name) for name in names]
    return quoted if len(quoted) > 1 or role == "ignore" else quoted[0]
