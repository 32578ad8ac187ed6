"""Give each column its role by rules. Where the rules do not decide, they raise a `Doubt`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from zoo.data.schema.sample import ID_NAME, Column, Sample, mostly
from zoo.data.schema.schema import FOLDERS, ROLES, TAGGING_NAMES, USUAL_NAMES, Roles
from zoo.data.sources.names import split_word_in
from zoo.data.sources.rows import UNNAMED, plain_name
from zoo.data.sources.source import FILE_NAMES

MIN_STEPS = 4
ROW_NAMES = re.compile(r"unnamed:?_?[01]|_index_level_0_")  # the nameless first column that pandas and R write
SPLIT_NAME = re.compile(r"(.*_)?(split|k?fold)(_.*|\d*)|(is_?)?(train|test|val|valid|validation|dev|holdout)(_?set)?")
GROUP_NAME = re.compile(r"(patient|subject|participant|speaker|user|donor|group|cluster|session)(_?(id|no|name))?")
TIME_NAME = re.compile(r"(.*_)?(date|time|datetime|timestamp)|t|step|time_?step")
SWITCHES = re.compile(r"(\W*+([01]|true|false)){3,}+.{0,5}", re.IGNORECASE)
DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})[ T\d:.+Z-]*")


class Doubt(Exception):
    """A Doubt says that only the user can tell whether `columns` have `role`. `left` are all columns without a role."""

    def __init__(self, role: str, columns: Sequence[Column], left: Sequence[Column]) -> None:
        self.role, self.columns, self.left = role, list(columns), list(left)


def assign_roles(
    sample: Sample, asked: Roles, inherited: Roles, paths: Sequence[Column] | None, *, has_tags: bool = False
) -> Roles:
    """Give each column of the training data its role.

    Args:
        sample: Some of the rows.
        asked: The roles that the user named.
        inherited: The roles in the run that this one starts from. They hold where the table has those columns.
        paths: `file_name` and `folder_name` where they differ among the files, or None for a task without a target.
        has_tags: Whether the target has a value for each position.
    """
    roles = {role: [_spelling(name, sample) for name in getattr(asked, role)] for role in ROLES}

    def left() -> list[Column]:
        taken = {name for names in roles.values() for name in names}
        return [column for column in sample.columns.values() if column.name not in taken]

    def offer(role: str, names: Sequence[str | None], count: int = 1) -> None:
        free = {plain_name(column.name): column.name for column in left()}
        found = [free[key] for name in names if name and (key := plain_name(name)) in free]
        if not roles[role] and (len(found) == count or role == "split"):
            roles[role] = found

    for role in ROLES:
        offer(role, getattr(inherited, role), len(getattr(inherited, role)))
    offer("input", [column.name for column in left() if column.kind == "media"])
    for role, usual in USUAL_NAMES.items():
        offer(role, usual)
    for role, usual in TAGGING_NAMES.items() if has_tags else ():
        offer(role, usual)
    offer("target", [sample.rows[0].origin.target])
    roles["ignore"] += [column.name for column in left() if ROW_NAMES.fullmatch(plain_name(column.name))]

    if splits := list(filter(states_a_split, left())):
        raise Doubt("split", splits, left())
    if paths is not None and not roles["target"]:
        own = [column for column in left() if column.kind != "empty"]
        candidates = own + [path for path in paths if not own or differs_in_words(path)]  # shards differ in a number
        if len(candidates) != 1 or not roles["input"] or ID_NAME.fullmatch(candidates[0].name):
            raise Doubt("target", candidates, left())
        roles["target"] = [candidates[0].name]
    if has_tags and not roles["scored"] and (masks := list(filter(_is_a_mask, left()))):
        raise Doubt("scored", masks, left())
    repeating = [sample[name] for name in roles["id"] if name in sample.repeating and not roles["time"]]
    groups = repeating + [column for column in left() if _is_a_group(column, sample)]
    if times := [column for column in left() if _is_a_time(column) and not roles["time"]]:
        raise Doubt("time", times, groups + left())
    if roles["time"] and not roles["id"]:
        raise Doubt("id", groups, left())
    if groups and not roles["group"]:
        raise Doubt("group", groups, left())
    is_family = False
    if not roles["input"]:
        roles["input"] = _input(left(), is_long=bool(roles["time"]))
        is_family = not roles["time"] and len(roles["input"]) > 1 and roles["input"] == numbered(roles["input"])
    roles["ignore"] += [column.name for column in left()]
    takes_more_steps = is_family and not UNNAMED.fullmatch(roles["input"][0])
    return Roles(**{role: tuple(names) for role, names in roles.items()}, takes_more_steps=takes_more_steps)


def numbered(names: Sequence[str]) -> list[str]:
    """Return the largest family of names such as t1, t2 and t3, in the order of their numbers."""
    families = defaultdict(list)
    for name in names:
        if match := re.fullmatch(r"(\D*)(\d{1,9})", plain_name(name)):
            families[match[1]].append((int(match[2]), name))
    largest: list[tuple[int, str]] = max(families.values(), key=len, default=[])
    return [name for _, name in sorted(largest)]


def states_a_split(column: Column) -> bool:
    words = (split_word_in(cell) if isinstance(cell, str) and len(cell) < 20 else (None, "") for cell in column.cells)
    has_words = column.kind == "text" and mostly(split and not rest for split, rest in words)
    return has_words or bool(SPLIT_NAME.fullmatch(plain_name(column.name)))


def differs_in_words(column: Column) -> bool:
    return len({re.sub(r"[\d_. -]", "", cell) for cell in column.cells}) > 1


def _input(left: list[Column], *, is_long: bool) -> list[str]:
    """Choose the input: the one column that is left, or else all that are left as a series."""
    filled = [column for column in left if column.kind != "empty"]
    if len(filled) == 1 and not is_long:
        return [filled[0].name]
    family = numbered([column.name for column in left if column.has_a_number or column.kind == "empty"])
    if len(family) >= max(MIN_STEPS, len(left) / 2) and not UNNAMED.fullmatch(family[0]):
        steps = family  # a broken cell in any of them is named when it is read
    else:
        steps = [column.name for column in filled if column.kind == "number" and not _is_no_step(column)]
    if len(steps) < (1 if is_long else MIN_STEPS):
        raise Doubt("input", filled, left)
    taken = set(steps)
    if others := [column for column in filled if column.name not in taken]:
        raise Doubt("ignore", others, left)
    return steps


def _spelling(name: str, sample: Sample) -> str:
    return name if name in (FOLDERS, *FILE_NAMES) and name not in sample else sample[name].name


def _is_a_group(column: Column, sample: Sample) -> bool:
    return column.name in sample.repeating or (
        column.kind != "empty" and bool(GROUP_NAME.fullmatch(plain_name(column.name)))
    )


def _is_a_mask(column: Column) -> bool:
    return column.kind != "empty" and mostly(SWITCHES.fullmatch(str(cell)[:200]) for cell in column.cells)


def _is_a_time(column: Column) -> bool:
    has_dates = column.kind != "empty" and mostly(DATE.fullmatch(str(cell)[:40]) for cell in column.cells)
    return has_dates or bool(TIME_NAME.fullmatch(plain_name(column.name)))


def _is_no_step(column: Column) -> bool:
    """Test whether a column of numbers counts the rows, or is named as an id or a label."""
    if ID_NAME.fullmatch(column.name) or re.search("label|class|target", column.name, re.IGNORECASE):
        return True
    first = [str(cell) for cell in column.first_cells]
    return len(first) > 3 and all(map(str.isdecimal, first)) and all(int(b) == int(a) + 1 for a, b in pairwise(first))
