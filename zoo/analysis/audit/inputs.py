"""Prepare the inputs on which a pretrained model is audited: stretches of a text or of audio, or images."""

import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo.analysis.audit.options import AuditOptions
from zoo.data.codecs.decode import open_image, read_audio, to_wave
from zoo.data.sources.files import list_files, media_kind
from zoo.utils.errors import InputError
from zoo.utils.io import read_bytes, read_text

MODALITIES = ("text", "image", "audio")
MAX_INPUTS, MIN_INPUTS, TOKENS_IN_ALL = 16, 4, 4096
MAX_CHARACTERS_PER_TOKEN = 64
SAMPLES_PER_TOKEN = 320  # of audio, where the config does not say


class Source(NamedTuple):
    """A Source holds the user's input, read as far as it can be before a model is loaded."""

    modality: str
    path: Path
    text: str
    files: list[Path]


def read_source(name: str, options: AuditOptions) -> Source:
    given = {modality: path for modality in MODALITIES if (path := getattr(options, modality))}
    if len(given) != 1:
        raise InputError(f"A pretrained model needs one input: zoo audit {name} text=FILE, image=FILE or audio=FILE")
    ((modality, path),) = given.items()
    if modality == "text":
        text = read_text(path)[: MAX_CHARACTERS_PER_TOKEN * (options.inputs or MAX_INPUTS) * options.tokens]
        if not text.strip():
            raise InputError(f"{path} holds no text.")
        return Source(modality, path, unicodedata.normalize("NFC", text), [])  # as tokenizers learn accents
    files = [file.path for file in list_files(path) if path.is_file() or media_kind(file.name) == modality]
    if not files:
        raise InputError(f"{path} holds no {modality} files.")
    return Source(modality, path, "", files)


def text_inputs(tokenizer: Any, source: Source, options: AuditOptions) -> dict[str, Tensor]:
    """Cut stretches from the start of the text, each with the special tokens that the model expects, such as [CLS]."""
    encoded = tokenizer(source.text, return_special_tokens_mask=True, verbose=False)
    ids, marks = encoded["input_ids"], encoded["special_tokens_mask"]
    start, end = (marks.index(0), len(ids) - marks[::-1].index(0)) if 0 in marks else (0, 0)
    before, body, after = ids[:start], ids[start:end], ids[end:]
    added = len(before) + len(after)
    size = min(options.tokens - added, len(body))
    if size < 1 or size + added < 2:
        raise InputError(
            f"The audit needs inputs of at least two tokens. Use more text than {source.path}, or raise tokens=."
        )
    count = min(_count(options, options.tokens), len(body) // size)
    return {"input_ids": torch.tensor([[*before, *body[n * size : (n + 1) * size], *after] for n in range(count)])}


def image_inputs(processor: Any, source: Source, options: AuditOptions) -> dict[str, Tensor]:
    """Load images from all over a folder, since its files may be sorted by class."""
    count = min(options.inputs or MAX_INPUTS, len(source.files))
    files = [source.files[n * len(source.files) // count] for n in range(count)]
    images = [open_image(read_bytes(file), str(file)) for file in files]
    return {"pixel_values": processor(images=images, return_tensors="pt")["pixel_values"]}


def audio_inputs(extractor: Any, config: Any, source: Source, options: AuditOptions) -> dict[str, Tensor]:
    """Join the audio files, and cut them into equal stretches. A model such as Whisper sets their length itself."""
    rate, own = extractor.sampling_rate, getattr(extractor, "n_samples", None)
    size = own or options.tokens * getattr(config, "inputs_to_logits_ratio", SAMPLES_PER_TOKEN)
    count = _count(options, size // SAMPLES_PER_TOKEN)
    waves: list[np.ndarray] = []
    for file in source.files:
        if (missing := count * size - sum(map(len, waves))) <= 0:
            break
        waves.append(to_wave(*read_audio(read_bytes(file), str(file), missing / rate), rate, crop=False) / 2**15)
    wave = np.concatenate(waves).astype(np.float32)
    if len(wave) < rate / 10:
        raise InputError(f"{source.path} holds less than a tenth of a second of audio.")
    stretches = [wave[n * size : (n + 1) * size] for n in range(max(min(count, len(wave) // size), 1))]
    features = extractor(stretches, sampling_rate=rate, return_tensors="pt")
    return {name: features[name] for name in ("input_values", "input_features") if name in features}


def _count(options: AuditOptions, tokens: int) -> int:
    return options.inputs or min(max(TOKENS_IN_ALL // tokens, MIN_INPUTS), MAX_INPUTS)
