"""Auditing a `transformers` model on a text file."""

import unicodedata
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import ess
from zoo.analysis.audit.options import AuditOptions
from zoo.runs.devices import start_accelerator
from zoo.settings.options import convert
from zoo.settings.schema import TrainerOptions
from zoo.utils.errors import InputError, needs_extra
from zoo.utils.io import read_text, user_path

PREFIX = "hf:"
INPUTS = 2
SECONDS = 30  # every cut is measured, so that dips at single tokens show
MAX_CHARACTERS_PER_TOKEN = 64


def text_for(name: str, options: AuditOptions) -> str:
    """As much of the file as the inputs can take, with its accents composed, as tokenizers learn them."""
    if options.text is None:
        raise InputError(f"A pretrained model needs a text to read: zoo audit {PREFIX}{name} text=FILE")
    text = read_text(options.text)[: MAX_CHARACTERS_PER_TOKEN * (options.inputs or INPUTS) * options.tokens]
    if not text.strip():
        raise InputError(f"{options.text} holds no text.")
    return unicodedata.normalize("NFC", text)


def audit_pretrained(
    name: str, text: str, options: AuditOptions, audit_options: Mapping[str, Any], device: Any
) -> ess.Report:
    tokenizer, model = _load(name)
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and options.tokens > limit:
        raise InputError(f"{name} reads at most {limit} tokens, not tokens={options.tokens}.")
    inputs = _stretches(tokenizer, text, options)
    choice = convert("trainer.device", device, TrainerOptions.__annotations__["device"])
    place = start_accelerator(TrainerOptions(device=choice)).device
    report = ess.audit(model.to(place), inputs.to(place), **{"cuts": "all", "seconds": SECONDS, **audit_options})
    report.name, report.tokens = name, [tokenizer.decode([token]) for token in inputs[0].tolist()]
    return report


def _stretches(tokenizer: Any, text: str, options: AuditOptions) -> Tensor:
    """(inputs, tokens), from the start of the text. Each has the marks that the model expects, such as [CLS]."""
    encoded = tokenizer(text, return_special_tokens_mask=True, verbose=False)
    ids, marks = encoded["input_ids"], encoded["special_tokens_mask"]
    start, end = (marks.index(0), len(ids) - marks[::-1].index(0)) if 0 in marks else (0, 0)
    before, body, after = ids[:start], ids[start:end], ids[end:]
    added = len(before) + len(after)
    size = min(options.tokens - added, len(body))
    if size < 1 or size + added < 2:
        raise InputError(f"A cut needs at least two tokens. Use more text than {options.text}, or raise tokens=.")
    count = min(options.inputs or INPUTS, len(body) // size)
    return torch.tensor([[*before, *body[n * size : (n + 1) * size], *after] for n in range(count)])


def _load(name: str) -> tuple[Any, Any]:
    if find_spec("transformers") is None:
        raise needs_extra("Auditing a pretrained model", "hf")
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
