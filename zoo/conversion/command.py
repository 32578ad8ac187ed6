"""Carry out `zoo convert`. Each of its two stages is an ordinary run, and the first's folder is in the second's."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from zoo.conversion import outcome
from zoo.conversion.start import mixer_spec
from zoo.conversion.steps import LayerStepper, ModelStepper
from zoo.conversion.teacher import Teacher
from zoo.mixers import Mixer
from zoo.mixers.base import call_with_mask
from zoo.models.backbone import MixerSpec, as_specs
from zoo.models.digest import weights_digest
from zoo.models.swapping import FAMILY_NAMES, attention_layers
from zoo.pretrained.hub import is_hub_name
from zoo.runs.folder import CHECKPOINT, CONFIG, FIRST_STAGE, Result, RunFolder
from zoo.runs.run import Run
from zoo.settings import options
from zoo.settings.identity import digest
from zoo.settings.plugins import PathLike, load_plugins
from zoo.settings.schema import Spec, TrainerOptions
from zoo.training.api import fit
from zoo.training.distributed import refuse_several_processes
from zoo.utils.errors import InputError
from zoo.utils.formatting import duration, plain_console, show_table
from zoo.utils.io import read_text, user_path, write_atomically
from zoo.utils.profiling import median_ms
from zoo.utils.registry import check_options, parameters_of

OUTCOME, DAMAGE = "conversion.json", "damage.json"
EXAMPLE = "zoo convert hf:distilbert/distilgpt2 mixer=hyena text=wiki.txt out=runs/hyena"
TRAINER = {"batch_size": 4, "weight_decay": 0.0, "warmup_steps": 30, "head_lr": None}
ENCODER, DECODER = {"max_steps": 4000, "eval_every": 1000}, {"max_steps": 300, "eval_every": 150, "eval_examples": 64}
LR, AT_DIM = 7e-4, 384  # the rate at that width; it scales inversely with the width
LAYER_STEPS, LAYER_LR = 1 / 2, 1.5  # the first stage's, as multiples of the second's
LAYER_COST, MODEL_COST = 4, 8  # of a step, in forward passes of the teacher
TASK_KEYS = ("task.length", "task.encoding", "task.input")
NOT_FOR_MATCHING = ("decay_penalty", "compile", "head_lr", "target_accuracy", "patience", "schedule")


def convert(
    model: str,
    /,
    *,
    mixer: MixerSpec,
    text: PathLike,
    out: PathLike,
    keep: int | None = None,
    layers: int | Sequence[int] | None = None,
    **settings: Any,
) -> Result:
    """Replace the attention of a pretrained model with a mixer, as `zoo convert` does. The same call resumes it.

    Args:
        model: hf:NAME, for a BERT, RoBERTa, ELECTRA, DistilBERT, GPT-2 or Llama model on the Hub or in a folder.
        mixer: A registered name, or a mapping with a `name` and options.
        text: Text like that which the model will read, as for `task=lm`. It needs no labels.
        out: The folder of the new run.
        keep: How many layers stay attention. It keeps those whose replacement alone raises the loss most.
        layers: In place of `keep`: the numbers of the layers to replace, from 0.
        **settings: `seed`, `plugins`, `task.length`, `task.encoding`, `task.input`, and options of `mixer` and
            `trainer`. A mapping stands for dotted keys.

    Example:
        zoo.convert("hf:sentence-transformers/all-MiniLM-L6-v2", mixer="orchid", text="wiki.txt", out="run")
    """
    refuse_several_processes("A conversion", "runs in one process")
    settings, folder = _dotted(settings), user_path(out)
    of_mixer = {key.partition(".")[2]: settings.pop(key) for key in list(settings) if key.startswith("mixer.")}
    of_trainer = [f"trainer.{name}" for name in parameters_of(TrainerOptions) if name not in NOT_FOR_MATCHING]
    check_options("key", settings, ["seed", "plugins", *TASK_KEYS, *of_trainer])
    if len(specs := as_specs(mixer)) > 1:
        raise InputError("Name one mixer. For a hybrid with attention, add keep=N or layers=[0,2].")
    load_plugins(settings.get("plugins"))
    mixer_spec(specs[0] | of_mixer, 1, True)  # a bad option is named before the download
    _check_folder(folder)

    base = _open_teacher(model)
    teacher = Teacher(base.model)
    numbers, keep = _layers_to_match(len(teacher.layers), keep, layers)
    spec = mixer_spec(specs[0] | of_mixer, teacher.heads, bool(base.task.causal))
    on_text = _teachers_run(base, text, settings)
    teacher.model.to(on_text.device)
    say = plain_console(quiet=on_text.config.trainer.quiet).print

    first = _first_stage(_student(on_text, spec, numbers, folder / FIRST_STAGE))
    try:
        first.folder.check_holds_no_other(first.config)
    except InputError:  # its own message would name the first stage's steps, which the user never gave
        raise InputError(
            f"{folder} holds a conversion with other settings or another text. Choose another out=DIR."
        ) from None
    has_weights = any(True for one in first.untrained_model().backbone.mixers().values() for _ in one.parameters())
    if not (folder / OUTCOME).exists():
        say(_cost_in_words(teacher, first, on_text))
    matched = _match_layers(teacher, first, say) if has_weights else {}
    if keep:
        numbers = _least_damaged(teacher, matched, first, keep, say)
    run = _student(on_text, spec, numbers, folder, history=digest(first.config.to_dict()))
    say("\nStage 2 of 2: the whole model matches the teacher.")
    result = fit(run, {"plugins": settings.get("plugins")}, partial(ModelStepper, matched, teacher))
    _report(teacher, run, say)
    return result


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    dotted: dict[str, Any] = {}
    for key, value in settings.items():
        dotted |= {f"{key}.{name}": own for name, own in value.items()} if isinstance(value, Mapping) else {key: value}
    return dotted


def _check_folder(folder: Path) -> None:
    if (folder / CONFIG).exists() and not all(map(RunFolder(folder).read_config().get, ("teacher", "pretrained"))):
        raise InputError(f"{folder} holds another run. Choose another out=DIR.")
    RunFolder(folder).check_is_run_or_empty()


def _open_teacher(name: str) -> Run:
    if not is_hub_name(name):
        raise InputError(f"Name a model on the Hub or its folder as hf:NAME, as in: {EXAMPLE}")
    base = Run.open(name)
    if not attention_layers(base.model):
        raise InputError(f"{name} cannot be converted: its attention is not that of {FAMILY_NAMES}.")
    return base


def _layers_to_match(depth: int, keep: Any, layers: Any) -> tuple[list[int], int]:
    keep = options.convert("keep", keep, NonNegativeInt | None)
    if keep is not None and layers is not None:
        raise InputError("keep= chooses the layers by measurement, and layers= names them. Give only one of the two.")
    if layers is None:
        if (keep or 0) >= depth:
            raise InputError(f"The model has {depth} layers, so keep must be below {depth}.")
        return list(range(depth)), keep or 0
    numbers = options.convert("layers", layers if isinstance(layers, Sequence) else [layers], list[int])
    if not numbers or not all(-depth <= number < depth for number in numbers):
        raise InputError(f"layers takes numbers from 0 to {depth - 1}, not {numbers}.")
    return sorted({number % depth for number in numbers}), 0


def _teachers_run(base: Run, text: PathLike, settings: Mapping[str, Any]) -> Run:
    """Return the teacher's run on the text, with the second stage's trainer options. The students share its data."""
    trainer = TRAINER | (DECODER if base.task.causal else ENCODER)
    trainer["lr"] = float(f"{LR * min(AT_DIM / base.config.model.dim, 4):.2g}")
    task = (
        {"task": "lm"}
        if base.task.causal
        else {
            "task": "match",
            "task.teacher": base.folder.reference,
            "task.teacher_digest": weights_digest(base.model.backbone),
        }
    )
    own = _dotted({"trainer": trainer}) | task | {"task.path": str(user_path(text)), "task.as_text": None}
    try:
        return Run.create(own | dict(settings), base=base)
    except InputError as error:
        error.args = (error.args[0].replace("task.path", "text"), *error.args[1:])
        raise


def _student(on_text: Run, spec: Spec, numbers: list[int], out: Path, history: str = "layers") -> Run:
    config = on_text.config
    assert config.pretrained is not None
    positions = on_text.task.seq_len if len(numbers) == config.model.depth and spec.name != "attention" else None
    pretrained = config.pretrained._replace(layers=numbers, positions=positions)
    return on_text.with_config(replace(config, mixers=(spec,), pretrained=pretrained, teacher=history), out)


def _first_stage(run: Run) -> Run:
    trainer = run.config.trainer
    steps = max(round(LAYER_STEPS * trainer.max_steps), 1)
    own = replace(trainer, max_steps=steps, eval_every=steps, lr=LAYER_LR * trainer.lr, trackers=(), tensorboard=False)
    return run.with_config(replace(run.config, trainer=own), run.folder.path)


def _cost_in_words(teacher: Teacher, first: Run, second: Run) -> str:
    trainer, length = second.config.trainer, second.task.seq_len
    tokens = second.examples(1).inputs.new_ones(trainer.batch_size, length).to(second.device)
    with second.accelerator.autocast():
        forward = median_ms({"teacher": lambda: teacher.model.features(tokens)}, rounds=3, warm_up=1)["teacher"] / 1000
    steps = first.config.trainer.max_steps, trainer.max_steps
    seconds = forward * (LAYER_COST * steps[0] + MODEL_COST * steps[1])
    return (
        f"The conversion takes {steps[0]:,} and then {steps[1]:,} steps of {tokens.numel():,} tokens, which is roughly "
        f"{duration(seconds)} here. trainer.max_steps= changes that. If it is stopped, the same command resumes it."
    )


def _match_layers(teacher: Teacher, run: Run, say: Callable[[str], None]) -> dict[int, Mixer]:
    say("\nStage 1 of 2: each mixer matches the output of its layer.")
    fit(run, None, partial(LayerStepper, teacher))
    (run.folder.path / CHECKPOINT).unlink(missing_ok=True)  # it is large, and the weights are all that is needed
    run.load_model()
    return run.model.to(run.device).backbone.mixers()


def _least_damaged(
    teacher: Teacher, matched: Mapping[int, Mixer], run: Run, keep: int, say: Callable[[str], None]
) -> list[int]:
    """Return the layers to replace. The measurement is stored, so that a resumed conversion chooses the same."""
    numbers, path = range(len(teacher.layers)), run.folder.path / DAMAGE
    if not path.exists():
        own = outcome.loss_with({}, teacher, run, "validation")
        stand_ins = [partial(call_with_mask, matched[n]) if matched else lambda x, mask: x for n in numbers]
        path.parent.mkdir(parents=True, exist_ok=True)
        losses = [outcome.loss_with({n: stand_ins[n]}, teacher, run, "validation") - own for n in numbers]
        write_atomically(path, json.dumps(losses))
    damage = json.loads(read_text(path))
    kept = sorted(sorted(numbers, key=lambda number: -damage[number])[:keep])
    say(f"Replacing one layer alone adds to the validation loss: {', '.join(f'{n}: {damage[n]:.4f}' for n in numbers)}")
    say(f"These layers stay attention: {', '.join(map(str, kept))}.")
    return [number for number in numbers if number not in kept]


def _report(teacher: Teacher, run: Run, say: Callable[[str], None]) -> None:
    path = run.folder.path / OUTCOME
    if not path.exists():
        say("\nComparing it with the teacher.")
        run.load_model()
        write_atomically(path, json.dumps(outcome.measure(teacher, run.model.to(run.device), run), indent=2) + "\n")
    measured = json.loads(read_text(path))
    say(f"\n{outcome.quality_in_words(measured)}")
    if not run.config.trainer.quiet:
        show_table(outcome.rows_by_length(measured))
    say(f"{outcome.break_even_in_words(measured)} These figures are in {path}")
