"""What `zoo generate` does: continuing a prompt with a language-model run, a token at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from zoo.data.corpus import clean
from zoo.models.window import tokens_to_read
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
    """The prompt and its continuation. The model reads the last `task.length` tokens, as in training."""
    options, run = open_with_options(path, settings, Options)
    if not isinstance(run.task, LanguageModel):
        raise InputError(f"{path} was trained on {run.config.task['name']}. Text comes from a run with task=lm.")
    inputs, window = run.task.inputs, run.task.seq_len
    prompt = inputs.normalised(options.prompt) if inputs.letters else clean(options.prompt)
    tokens = inputs.coder.encode(prompt).tolist()
    if not tokens:
        raise InputError("The prompt has no tokens. Give a word or two.")
    model, generator, state = run.model.to(run.device), generator_for(options.seed, "generate"), None
    for _ in range(options.tokens):
        count = tokens_to_read(len(tokens), window)
        if count <= tokens_to_read(len(tokens) - 1, window):
            state = None
        chunk = tokens[-count:] if state is None else tokens[-1:]
        y, state = model.backbone.step(model.encoder(torch.tensor([chunk], device=run.device)), state)
        tokens.append(_choose(model.head(y[0, -1]).cpu().double(), options, generator))
    return inputs.coder.decode(tokens)


def _choose(logits: Tensor, options: Options, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise InputError("The model's logits are not finite. Its training may have diverged.")
    logits, tokens = logits.topk(min(options.top_k or len(logits), len(logits)))
    if not options.temperature:
        return int(tokens[0])
    probs = ((logits - logits[0]) / options.temperature).softmax(-1)
    return int(tokens[torch.multinomial(probs, 1, generator=generator)])
