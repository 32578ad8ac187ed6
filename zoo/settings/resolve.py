"""Turn the user's settings into a resolved config.

Later sources win: a constructor's defaults, the presets, the run that `init` names, then the user's settings, of which
a model preset is one. Nothing here reads data: what the data decides comes in as `Findings`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from zoo.mixers.registry import MIXERS
from zoo.models.backbone import as_specs
from zoo.settings import presets
from zoo.settings.inheritance import Base, Inherited, stretched
from zoo.settings.options import convert, mixer_parameters, model_parameters, task_parameters
from zoo.settings.plugins import Plugin, load_plugins
from zoo.settings.schema import RunConfig, Spec, TrainerOptions, create_task
from zoo.tasks import TASKS, Task
from zoo.tasks.base import Findings
from zoo.utils.errors import InputError, unknown
from zoo.utils.registry import parameters_of

DEFAULTS = {"mixer": "orchid", "task": "recall", "model": None, "trainer": None}


@dataclass(frozen=True, kw_only=True)
class Request:
    """A Request holds the user's checked settings, with the presets and the task that they name."""

    seed: int
    plugins: list[Plugin]
    task_spec: Spec
    task: Task
    mixers: list[dict[str, Any]]  # as the user named them
    given: dict[str, dict[str, Any]]  # the user's options, by section
    presets: list[dict[str, Any]]  # for each mixer, by section
    inherited: Inherited
    base: Base | None

    def config(self, found: Findings) -> RunConfig:
        """Return the run's config, still without the digests of the data and of the base's weights."""
        given, preset = self.given, self.presets[0]
        stretch = 1 if self.base is None else self.base.stretch(self.task_spec.name, self.task, found.seq_len, given)
        from_task = {"seq_len": found.seq_len} | ({} if self.task.causal is None else {"causal": self.task.causal})
        model = {**self.inherited.model, **preset["model"], **given["model"]}
        if model.get("parameters") and "mlp_ratio" in given["model"]:
            raise InputError("model.parameters sets model.mlp_ratio. Give only one of the two.")
        left_out = "short_conv" if model.get("short_conv") else None  # model.short_conv replaces a mixer preset's
        mixers = [
            _mixer_spec(
                spec,
                {key: value for key, value in own["mixer"].items() if key != left_out},
                from_task,
                stretched(kept, stretch),
                given["mixer"],
            )
            for spec, own, kept in zip(self.mixers, self.presets, self.inherited.mixers, strict=True)
        ]
        pretrained = self.base and self.base.config.pretrained
        return RunConfig.from_dict(
            {
                "seed": self.seed,
                "mixer": mixers,
                "task": {**self.task_spec, **found.task},
                "model": model,
                "trainer": {**found.trainer, **preset["trainer"], **self._fine_tuning(), **given["trainer"]},
                "pretrained": pretrained and pretrained._asdict(),
                "plugins": [plugin._asdict() for plugin in self.plugins],
            }
        )

    def _fine_tuning(self) -> dict[str, Any]:
        return self.base.fine_tuning(self.task_spec.name) if self.base and self.base.is_pretrained else {}


def resolve(settings: Mapping[str, Any]) -> RunConfig:
    """Return the config of `settings`, as far as it is known without the data."""
    request = parse(settings)
    return request.config(Findings(request.task.seq_len))


def parse(settings: Mapping[str, Any], base: Base | None = None) -> Request:
    """Check `settings`, which has the command line's keys except `out`. A mapping stands for dotted keys."""
    plugins = load_plugins(settings.get("plugins", ()))
    choices, options, strays = _sort_settings(settings, DEFAULTS | ({} if base is None else base.choices()))
    specs = as_specs(choices["mixer"])
    names = [str(spec["name"]) for spec in specs]
    for group in ("task", "model", "trainer"):
        if not isinstance(choices[group], str | None):
            raise InputError(f"{group} takes one name, not {choices[group]!r}.")
    if strays:  # first, since a name is unknown if `plugins` was mistyped
        task_name = choices["task"] if choices["task"] in TASKS else "recall"
        raise _unknown_key(strays[0], _known_keys([name for name in names if name in MIXERS], task_name))
    keys = _known_keys(names, choices["task"])
    if "dim" in options["mixer"]:
        dim = options["mixer"].pop("dim")
        if options["model"].setdefault("dim", dim) != dim:
            raise InputError("mixer.dim and model.dim differ, but one width serves the whole model. Give only one.")
    for section, given in options.items():
        for option in given:
            if f"{section}.{option}" not in keys:
                raise _unknown_key(f"{section}.{option}", keys)

    composed = [presets.compose(**(choices | {"mixer": name})) for name in names]
    # A model's preset may set options of the task.
    tuned = presets.compose(task=None, model=choices["model"])["task"] if choices["model"] else {}
    if tuned and tuned["name"] != choices["task"]:
        raise InputError(f"model={choices['model']} is a preset for one task. Add task={tuned['name']}.")
    nothing = Inherited([Spec(name, {}) for name in names], {}, {})
    inherited = nothing if base is None else base.inherited(names, choices["task"], options)
    task_spec = Spec.checked(
        "task", {"name": choices["task"], **composed[0]["task"], **inherited.task, **tuned, **options["task"]}
    )
    seed = convert("seed", settings.get("seed", 0 if base is None else base.config.seed), int)
    task = create_task(task_spec, seed)
    if task.other_preset is not None:
        composed = [presets.compose(**(choices | {"mixer": name, "task": task.other_preset})) for name in names]
    if base is not None and not choices["model"]:  # a task's preset must not reshape a base
        composed[0]["model"] = {}
    return Request(
        seed=seed,
        plugins=plugins,
        task_spec=task_spec,
        task=task,
        mixers=specs,
        given=options,
        presets=composed,
        inherited=inherited,
        base=base,
    )


def _sort_settings(
    settings: Mapping[str, Any], defaults: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]], list[str]]:
    """Return each section's chosen name, each section's options, and the keys that belong to no section."""
    choices: dict[str, Any] = dict(defaults)
    options: dict[str, dict[str, Any]] = {section: {} for section in DEFAULTS}
    strays = []
    for key, value in settings.items():
        section, _, option = key.partition(".")
        if section not in DEFAULTS:
            strays += [] if key in ("seed", "plugins", "init") else [key]
        elif option:
            options[section][option] = value
        elif isinstance(value, Mapping):
            options[section] |= value
        elif value is not None:
            choices[section] = value
    for section, given in options.items():
        choices[section] = given.pop("name", choices[section])
    return choices, options, strays


def _known_keys(mixers: list[str], task: str) -> list[str]:
    keys = ["seed", "out", "plugins", "init", *DEFAULTS]
    for name in mixers:
        prefixes = ["mixer"] if len(mixers) == 1 else ["mixer", f"mixer.{name}"]
        keys += [f"{prefix}.{option}" for prefix in prefixes for option in mixer_parameters(name)]
    sections = {"task": task_parameters(task), "model": model_parameters(), "trainer": parameters_of(TrainerOptions)}
    return keys + [f"{section}.{option}" for section, parameters in sections.items() for option in parameters]


def _unknown_key(key: str, keys: list[str]) -> InputError:
    section, _, option = key.rpartition(".")
    if misplaced := [known for known in keys if known.rpartition(".")[2] == option]:
        return InputError(f"Unknown key {key!r}. Did you mean {misplaced[0]!r}?")
    if key == "task.path":
        return InputError("This task reads no files. For task.path, add task=classify, regress, tag or lm.")
    siblings = {known for known in keys if known.rpartition(".")[0] == section}
    return unknown("key", key, siblings or {known for known in keys if "." not in known})


def _mixer_spec(
    spec: Mapping[str, Any],
    preset: Mapping[str, Any],
    from_task: dict[str, Any],
    inherited: Mapping[str, Any],
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """Merge one mixer's options.

    In a hybrid, `mixer.option` reaches every mixer that takes it, and `mixer.NAME.option` only the mixer NAME.
    """
    name = str(spec["name"])
    parameters = mixer_parameters(name)
    if "dim" not in parameters_of(MIXERS[name]) or "seq_len" not in parameters:
        raise InputError(f"The constructor of the mixer {name} must take dim and seq_len.")
    if "causal" in from_task and "causal" not in parameters:
        raise InputError(f"This task sets the direction, so the constructor of the mixer {name} must take causal.")
    default_direction = {}
    if "causal" in parameters and parameters["causal"].default is parameters["causal"].empty:
        default_direction = {"causal": True}
    shared = {option: value for option, value in options.items() if option in parameters}
    own = {key.partition(".")[2]: value for key, value in options.items() if key.startswith(f"{name}.")}
    preset = {option: value for option, value in preset.items() if option in parameters}
    merged = {**preset, **default_direction, **from_task, **inherited, **shared, **spec, **own}
    if from_task.get("causal") and not merged["causal"]:
        raise InputError("This task needs a causal mixer: any other would read its targets. Set mixer.causal=true.")
    return merged
