"""Define a run's schema: the role of each column, and the codecs of its input and its target."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from zoo.data.codecs import INPUT_CODECS, TARGET_CODECS
from zoo.data.codecs.base import InputCodec, TargetCodec
from zoo.utils.formatting import some_of

ROLES = (
    "input",
    "target",
    "scored",
    "id",
    "time",
    "split",
    "group",
    "ignore",
)  # each is also an option, as in `task.input`
FOLDERS = "folders"  # in `task.ignore`, it turns off the groups and duplicates that folder and file names imply
USUAL_NAMES = {
    "input": ("text", "sequence"),
    "target": ("label", "target"),
    "id": ("id",),
    "split": ("split", "is_test"),
    "group": ("speaker_id",),
}
TAGGING_NAMES = {"input": ("tokens", "words"), "target": ("labels", "tags")}  # further ones, for `tag`


@dataclass(frozen=True, kw_only=True)
class Roles:
    """Roles lists the columns that have each role. The user's options are a Roles too, with the other roles empty."""

    input: tuple[str, ...] = ()
    target: tuple[str, ...] = ()
    scored: tuple[str, ...] = ()  # says which positions have their tags scored
    id: tuple[str, ...] = ()
    time: tuple[str, ...] = ()  # with it, the rows of an id are the steps of one series
    split: tuple[str, ...] = ()
    group: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()  # all others
    takes_more_steps: bool = False  # whether the inputs are t1, t2 and so on, of which a file may have any number

    @classmethod
    def named(cls, **options: str | list[str] | None) -> "Roles":
        """Return the roles that the user's options name."""
        names: dict[str, Any] = {
            role: (own,) if isinstance(own, str) else tuple(own or ()) for role, own in options.items()
        }
        return cls(**names)

    @property
    def columns(self) -> list[str]:
        return [name for role in ROLES for name in getattr(self, role)]

    @property
    def known_names(self) -> list[str]:
        """Return the column names by which a table's header row is recognised."""
        return [*self.columns, *(name for names in USUAL_NAMES.values() for name in names)]


@dataclass(frozen=True)
class Schema:
    roles: Roles
    inputs: InputCodec
    targets: TargetCodec | None = None  # a language model has none, and predicts the tokens of its input

    def to_dict(self) -> dict[str, Any]:
        codecs = {"inputs": self.inputs, "targets": self.targets}
        stored = {name: codec and {"kind": type(codec).__name__} | asdict(codec) for name, codec in codecs.items()}
        return {"roles": asdict(self.roles)} | stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Schema":
        def fields(part: str) -> dict[str, Any]:
            return {k: tuple(v) if isinstance(v, list) else v for k, v in stored[part].items() if k != "kind"}

        targets = TARGET_CODECS[stored["targets"]["kind"]](**fields("targets")) if stored["targets"] else None
        return cls(Roles(**fields("roles")), INPUT_CODECS[stored["inputs"]["kind"]](**fields("inputs")), targets)

    def describe(self) -> str:
        """Return the roles in words, as they are shown before training."""
        roles = self.roles
        remarks = {"input": f", as {self.inputs.describe()}", "target": self.targets.remark if self.targets else ""}
        shown = [role for role in ROLES if getattr(roles, role) and (role != "target" or self.targets)]
        titles = {role: "Not read" if role == "ignore" else role.capitalize() for role in shown}
        return " ".join(f"{titles[role]}: {some_of(getattr(roles, role))}{remarks.get(role, '')}." for role in shown)
