"""Upgrade what earlier releases stored to the current format as it is read. No other module knows those formats.

Format 1 of a run's folder has no schema and no history. Release 0.1 also stored fewer options, no objective and no
tokenizer, and its leaderboards no configs. The files are never changed, unless the run is trained further.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from zoo.data.codecs.classes import Classes
from zoo.data.codecs.text import Text
from zoo.data.codecs.tokenizers import read_tokenizer
from zoo.data.records import Records
from zoo.data.schema.rules import numbered
from zoo.data.schema.schema import FOLDERS, Roles, Schema
from zoo.data.sources.rows import UNNAMED
from zoo.data.splits import SPLITS, TEST, TRAIN, VALIDATION
from zoo.data.splitting.history import History
from zoo.data.splitting.holdout import by_class, by_speaker, hashed, speaker_share
from zoo.data.splitting.splitter import assign_splits
from zoo.data.text import PlainText
from zoo.settings import identity
from zoo.settings.plugins import SOURCE_DIGESTS
from zoo.settings.schema import RunConfig
from zoo.tasks.base import Prior
from zoo.utils.errors import InputError

Stored = Mapping[str, Any]


def upgrade_config(stored: Stored) -> dict[str, Any]:
    """Add the options that are newer than a stored config, and replace a plugin's text hash with its code hash."""
    upgraded = identity.by_section(stored, lambda section, options: {**identity.implied(section, options), **options})
    of_code = {source: code for code, source in SOURCE_DIGESTS.items()}
    plugins = [{**one, "sha256": of_code.get(one["sha256"], one["sha256"])} for one in stored["plugins"]]
    return upgraded | {"plugins": plugins}


def earlier_name(config: RunConfig) -> str:
    """Return the name that this run had in releases that hashed a plugin's whole text, and not only its code."""
    plugins = tuple(one._replace(sha256=SOURCE_DIGESTS.get(one.sha256, one.sha256)) for one in config.plugins)
    return replace(config, plugins=plugins).name


def differences(stored: Stored | None, wanted: Stored) -> list[str]:
    """List how a stored config differs from a wanted one.

    A leaderboard's record without a config is known by its name alone, so the list is then empty.
    """
    return [] if stored is None else identity.differences(upgrade_config(stored), wanted)


def settings_for_base(stored: Stored, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a new run that are needed to open its `init` run: the path of a moved tokenizer."""
    task = settings.get("task")
    tokenizer = settings.get("task.tokenizer") or (task.get("tokenizer") if isinstance(task, Mapping) else None)
    return {"task.tokenizer": tokenizer} if tokenizer and stored["task"].get("tokenizer") else {}


def upgrade_about(about: Stored, config: RunConfig, result: Any) -> dict[str, Any]:
    """Return the labels, objective, length and `Schema` that were stored with some weights."""
    if about["format"] > 1:
        return {**about, "schema": about["schema"] and Schema.from_dict(about["schema"])}
    by_scores = result and ("classification" if "accuracy" in result.test else "regression")
    schema = _schema_of(about["task"], config) if about.get("task") else _first_releases_schema(about["labels"], config)
    return {"objective": by_scores, "seq_len": None, **about, "schema": schema}


def lacks_history(stored_config: Stored) -> bool:
    return int(stored_config["format"]) == 1


def rebuild_history(
    configs: Sequence[RunConfig], schema: Schema, result: Any, history_at: Callable[[str], History]
) -> History | None:
    """Split a run's data again as its release did. Return None if no config points to that data unchanged."""
    own, init = _own_history(configs, schema, result), configs[0].init
    if own is None or init is None:
        return own
    try:
        return replace(own, train=np.union1d(own.train, history_at(init.path).train))
    except InputError:
        warnings.warn(
            f"Cannot open {init.path}, so the records that it was trained on cannot be left out.", stacklevel=1
        )
        return own


def _own_history(configs: Sequence[RunConfig], schema: Schema, result: Any) -> History | None:
    for config in configs:
        task: Any = config.create_task()
        task.take_prior(Prior(schema))
        try:
            with warnings.catch_warnings(action="ignore"):  # the run showed these warnings when it was trained
                if task.fingerprint() == config.data.files:
                    return _text_history(task.text) if schema.targets is None else _record_history(task, config, result)
        except InputError:
            continue
    return None


@dataclass(frozen=True, kw_only=True)
class _WithoutTokenizer(Text):
    """This codec stands in for a run's tokenizer that cannot be found, so that the run's model still opens."""

    size: int
    why: str

    @property
    def vocab(self) -> int:
        return self.size

    @property
    def coder(self) -> Any:
        raise InputError(self.why)


def _schema_of(state: Stored, config: RunConfig) -> Schema:
    columns, targets = state["columns"] or {"inputs": ["text"], "targets": []}, state.get("targets")
    roles = Roles.named(
        input=columns["inputs"],
        target=columns["targets"],
        **{role: columns.get(role) for role in ("id", "split", "group")},
    )
    is_family = state["kind"] == "Series" and len(roles.input) > 1 and numbered(roles.input) == list(roles.input)
    is_family = is_family and not UNNAMED.fullmatch(roles.input[0])
    roles = replace(roles, takes_more_steps=is_family and not config.task.get("input"))
    if targets and "mean" in targets:
        targets = {**targets, "kind": "Numbers"}
    elif targets:
        own = {
            "names": targets["names"],
            "separator": targets["separator"] or "|",
            "is_indicators": targets["is_indicators"],
        }
        targets = own | {"kind": "Labels" if targets["is_multilabel"] else "Classes"}
    return Schema.from_dict(
        {"roles": asdict(roles), "inputs": {**state["inputs"], "kind": state["kind"]}, "targets": targets}
    )


def _first_releases_schema(labels: list[str] | None, config: RunConfig) -> Schema | None:
    if config.task.name in ("cifar10", "speech"):  # their folders gave no duplicates, and no groups of images
        ignore = FOLDERS if config.task.name == "cifar10" else None
        roles = Roles.named(input="file", target="label", group="speaker_id", ignore=ignore)
        return Schema(roles, getattr(config.create_task(), "inputs"), Classes(names=tuple(labels or ())))  # noqa: B009
    if config.task.name not in ("lm", "mlm"):
        return None
    try:
        inputs = Text(tokenizer=config.task["tokenizer"] and read_tokenizer(config.task["tokenizer"]))
        if inputs.coder.names != labels:
            raise InputError(
                f"task.tokenizer: {config.task['tokenizer']} is not the one that this run was trained with."
            )
    except InputError as error:
        inputs = _WithoutTokenizer(size=len(labels or range(256)), why=str(error))
    return Schema(Roles(input=("text",)), inputs)


def _text_history(text: Any) -> History:
    """Rebuild the history of a run on text. Format 1 split the pieces of records one by one, without groups."""
    if isinstance(text, PlainText):
        return text.history
    apart = replace(text.keys, twin=np.zeros_like(text.keys.twin), group=np.zeros_like(text.keys.group))
    splits = assign_splits(apart, text.stated, History(), text.hold_out, text.pieces.where)
    return History().after(text.keys, text.stated, splits)


def _record_history(task: Any, config: RunConfig, result: Any) -> History | None:
    """Rebuild the history of a run on labelled records, or return None if the splits' sizes do not come out right.

    Format 1 ranked records by the hash of their stored form, and a stated split could have a group on both sides.
    """
    records: Records = task.records
    targets = task.stated_objective()
    records.keep_known_targets(targets)
    (cells, codes), stated, rows = records.usable_targets(), records.stated_splits(), range(len(records.usable))
    strata, names = targets.strata(cells)[codes], [records.groups[0][code].decode() for code in records.groups[1]]
    if is_speech := config.task.name == "speech":  # a clip without a speaker was its own
        names = [name or PurePath(records.where(row)).stem for row, name in enumerate(names)]
    record = np.array([hashed(records.store.array(row, np.uint8).tobytes()) for row in rows])
    group = np.array([hashed(name.encode()) if name else 0 for name in names])

    def hold_out(new: np.ndarray, unit: np.ndarray, missing: Sequence[int]) -> np.ndarray:
        if is_speech:
            return by_speaker(unit, np.array([speaker_share(names[row]) for row in new]), missing)
        return by_class(unit, record[new], strata[new], missing, task.most_validation)

    for then in (stated, stated.clip(max=TRAIN)):  # a flag that was written as Y and N held nothing out
        keys = replace(records.keys, record=record, group=group * (then == TRAIN))
        splits = assign_splits(keys, then, History(), hold_out, records.where)
        if result is None or _has_the_sizes_of(splits, result, config):
            history = History().after(records.keys, stated, splits)
            return history if then is stated else history.for_another_run()
    return None


def _has_the_sizes_of(splits: np.ndarray, result: Any, config: RunConfig) -> bool:
    """Test whether today's readers see the records that the run saw."""
    sizes = [(getattr(result, SPLITS[n])["examples"], int((splits == n).sum())) for n in (VALIDATION, TEST)]
    return all(then == now or (then < now and config.trainer.eval_examples) for then, now in sizes)
