"""Audit a `transformers` model on a text, on images or on audio."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, float32, nn

import ess
from ess.errors import TooManyWeightsError
from zoo.analysis.audit.inputs import Source, audio_inputs, image_inputs, text_inputs
from zoo.analysis.audit.options import AuditOptions
from zoo.pretrained.hub import SAFELY, loading, read_config
from zoo.runs.devices import start_accelerator
from zoo.settings.options import convert
from zoo.settings.schema import TrainerOptions
from zoo.utils.errors import InputError
from zoo.utils.seeding import global_seed

SECONDS, TOKEN_FIGURE_SECONDS = 40, 15
WHISPER_SECONDS = 60  # its inputs have 1,500 tokens
ARGUMENTS = {"text": ("input_ids",), "image": ("pixel_values",), "audio": ("input_values", "input_features")}
TOWERS = {
    "text": ("text_model", "language_model"),
    "image": ("vision_model", "vision_tower"),
    "audio": ("audio_tower",),
}


def audit_pretrained(
    name: str, source: Source, options: AuditOptions, audit_options: Mapping[str, Any], device: Any
) -> ess.Report:
    if read_config(name).get("model_type") == "hyenadna":
        fix = "Audit a run that was fine-tuned from it, or in Python call ess.audit on the model from zoo.load."
        raise InputError(f"zoo audit runs {name} in transformers, which cannot load HyenaDNA. {fix}")
    with loading(name) as (transformers, location):
        whole = transformers.AutoModel.from_pretrained(location, dtype=float32, **SAFELY)
    model = _part_for(source.modality, whole, name)
    inputs, tokens = _inputs(name, model, source, options)
    choice = convert("trainer.device", device, TrainerOptions.__annotations__["device"])
    place = start_accelerator(TrainerOptions(device=choice)).device
    inputs = {argument: tensor.to(place) for argument, tensor in inputs.items()}
    budget: dict[str, Any] = {"seconds": WHISPER_SECONDS if "input_features" in inputs else SECONDS, **audit_options}

    report, inputs = _audit_what_fits(model.to(place), inputs, budget, may_drop=options.inputs is None)
    report.name, report.tokens = name, tokens
    if tokens and len(tokens) <= 512 and any(one.input_cuts for one in report.measurements):
        first = {argument: tensor[:1] for argument, tensor in inputs.items()}
        every_cut: dict[str, Any] = budget | {"cuts": "all", "seconds": TOKEN_FIGURE_SECONDS}
        report.first_input = ess.audit(model, first, **every_cut)
    if options.untrained:
        with global_seed(0, "weights"):
            untrained = transformers.AutoModel.from_config(whole.config, dtype=float32, trust_remote_code=False)
        report.untrained = ess.audit(_part_for(source.modality, untrained, name).to(place), inputs, **budget)
    return report


def _audit_what_fits(
    model: nn.Module, inputs: dict[str, Tensor], budget: dict[str, Any], *, may_drop: bool
) -> tuple[ess.Report, dict[str, Tensor]]:
    """Audit the model, halving the number of inputs while their attention weights exceed the memory budget.

    Return the report, and the inputs that were audited.
    """
    while True:
        try:
            return ess.audit(model, inputs, **budget), inputs
        except TooManyWeightsError:
            if not may_drop or len(next(iter(inputs.values()))) == 1:
                raise
        inputs = {argument: tensor[::2] for argument, tensor in inputs.items()}


def _part_for(modality: str, model: nn.Module, name: str) -> nn.Module:
    """Return the tower of the model that takes the modality, or else the model itself."""
    for part in (*(getattr(model, tower, None) for tower in TOWERS[modality]), model):
        if isinstance(part, nn.Module) and _takes(part, modality):
            return part
    others = [f"{other}=FILE" for other in ARGUMENTS if _takes(model, other)]
    raise InputError(f"{name} takes no {modality}." + (f" Give it {' or '.join(others)}." if others else ""))


def _takes(model: nn.Module, modality: str) -> bool:
    return not set(ARGUMENTS[modality]).isdisjoint(inspect.signature(model.forward).parameters)


def _inputs(name: str, model: Any, source: Source, options: AuditOptions) -> tuple[dict[str, Tensor], list[str] | None]:
    """Return the model's arguments, and for a text the tokens of the first input."""
    reader = {"text": "AutoTokenizer", "image": "AutoImageProcessor", "audio": "AutoFeatureExtractor"}[source.modality]
    with loading(name) as (transformers, location):
        processor = getattr(transformers, reader).from_pretrained(location, trust_remote_code=False)
    if source.modality == "image":
        return image_inputs(processor, source, options), None
    if source.modality == "audio":
        return audio_inputs(processor, model.config, source, options), None
    from zoo.hf.positions import position_limit  # it needs an extra

    if (limit := position_limit(model)) and options.tokens > limit:
        raise InputError(f"{name} reads at most {limit} tokens, not tokens={options.tokens}.")
    inputs = text_inputs(processor, source, options)
    return inputs, [processor.decode([token]) for token in inputs["input_ids"][0].tolist()]
