"""Auditing a `transformers` model on a text file."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch

import ess
from zoo.auditing.options import AuditOptions
from zoo.errors import InputError
from zoo.files import read_text, user_path
from zoo.training.config import TrainerOptions
from zoo.training.devices import start_accelerator
from zoo.training.options import convert

PREFIX = "hf:"
INPUTS = 2
SECONDS = 30  # every cut is measured, so that dips at single tokens show
MOST_CHARACTERS_PER_TOKEN = 64


def audit_pretrained(name: str, options: AuditOptions, audit_options: Mapping[str, Any], device: Any) -> ess.Report:
    """The inputs are the first stretches of the text, of `options.tokens` each."""
    if options.text is None:
        raise InputError(f"A pretrained model needs a text to read: zoo audit {PREFIX}{name} text=FILE")
    count = options.inputs or INPUTS
    text = read_text(options.text)[: MOST_CHARACTERS_PER_TOKEN * count * options.tokens]
    tokenizer, model = _load(name)
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and options.tokens > limit:
        raise InputError(f"{name} reads at most {limit} tokens, not tokens={options.tokens}.")
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    length = min(options.tokens, len(ids))
    if length < 2 or not text.strip():
        raise InputError(
            f"A cut needs at least two tokens, and {options.text} gives {length} at tokens={options.tokens}."
        )
    inputs = ids[: min(count, len(ids) // length) * length].view(-1, length)
    choice = convert("trainer.device", device, TrainerOptions.__annotations__["device"])
    place = start_accelerator(TrainerOptions(device=choice)).device
    report = ess.audit(model.to(place), inputs.to(place), **{"cuts": "all", "seconds": SECONDS, **audit_options})
    report.name, report.tokens = name, [tokenizer.decode([token]) for token in inputs[0].tolist()]
    return report


def _load(name: str) -> tuple[Any, Any]:
    if find_spec("transformers") is None:
        raise InputError("Auditing a pretrained model needs transformers. Run: pip install transformers")
    import transformers

    transformers.logging.set_verbosity_error()  # the unused head is expected
    transformers.logging.disable_progress_bar()
    source = str(user_path(name)) if name.startswith("~") else name
    try:
        model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32, trust_remote_code=False)
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False), model
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Could not load {name!r} from the Hub or as a folder: {reason}") from error
