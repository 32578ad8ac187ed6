"""What `zoo generate` does: continuing a prompt with a language-model run, a token at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from zoo.data.corpus import clean
from zoo.runs.run import open_with_options
from zoo.settings.plugins import PathLike
from zoo.tasks.text import LanguageModel
from zoo.utils.errors import InputError
from zoo.utils.seeding import generator_for


@dataclass(frozen=True, kw_only=True)
class Options:
    prompt: str
    tokens: PositiveInt = 200
    temperature: NonNegativeFloat = 0.8  # 0 takes the likeliest token
    top_k: PositiveInt | None = None
    seed: int = 0


@torch.no_grad()
def continue_prompt(path: PathLike, settings: Mapping[str, Any]) -> str:
    """The prompt and its continuation."""
    options, run = open_with_options(path, settings, Options)
    if not isinstance(run.task, LanguageModel):
        raise InputError(f"{path} was trained on {run.config.task['name']}. Text comes from a run with task=lm.")
    model, tokenizer, device = run.model, run.task.tokenizer, run.device
    tokens = chunk = tokenizer.encode(clean(options.prompt)).tolist()
    if not tokens:
        raise InputError("The prompt has no tokens. Give a word or two.")
    model.to(device)
    generator, state = generator_for(options.seed, "generate"), None
    for _ in range(options.tokens):
        y, state = model.backbone.step(model.encoder(torch.tensor([chunk], device=device)), state)
        chunk = [_choose(model.head(y[0, -1]).cpu().double(), options, generator)]
        tokens = tokens + chunk
    return tokenizer.decode(tokens)


def _choose(logits: Tensor, options: Options, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise InputError("The model's logits are not finite this far past its training length. Lower tokens=.")
    logits, tokens = logits.topk(min(options.top_k or len(logits), len(logits)))
    if not options.temperature:
        return int(tokens[0])
    probs = ((logits - logits[0]) / options.temperature).softmax(-1)
    return int(tokens[torch.multinomial(probs, 1, generator=generator)])
