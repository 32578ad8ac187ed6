"""Carry out `zoo generate`, which continues a prompt with a language-model run, a token at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from zoo.data.codecs.text import FOREIGN, ModelText, Text
from zoo.data.sources.corpus import clean
from zoo.models.window import first_to_read
from zoo.runs.model import Model
from zoo.runs.run import open_with_options
from zoo.runs.transfer import text_inputs
from zoo.settings.plugins import PathLike
from zoo.utils.errors import InputError
from zoo.utils.seeding import generator_for

ALPHABETS = {"dna": "ACGT\n", "protein": "ACDEFGHIKLMNPQRSTVWY\n"}  # a line end closes a record


@dataclass(frozen=True, kw_only=True)
class Options:
    prompt: str
    tokens: PositiveInt = 200
    samples: PositiveInt = 1  # continuations, which are generated as one batch
    temperature: NonNegativeFloat = 0.8  # 0 takes the likeliest token
    top_k: PositiveInt | None = None
    seed: int = 0


def continue_prompt(path: PathLike, settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield the prompt and its continuation as they come. Further samples follow, each after an empty line."""
    options, run = open_with_options(path, settings, Options)
    if (inputs := text_inputs(run.task)) is None or not run.task.causal:
        raise InputError(f"{path} was trained on {run.config.task.name}. Text comes from a run with task=lm.")
    prompt = inputs.normalised(options.prompt) if inputs.letters else clean(options.prompt)
    if not (tokens := inputs.coder.encode(prompt).tolist()):
        raise InputError("The prompt has no tokens. Give a word or two.")
    if inputs.letters and (foreign := FOREIGN[inputs.letters].search(prompt)):
        raise InputError(f"This run reads {inputs.describe()}, and the prompt has {foreign[0]!r}.")
    is_rna = inputs.letters == "dna" and "U" in options.prompt.upper()

    def spelled(text: str) -> str:
        return text.replace("T", "U") if is_rna else text

    choose = chooser(options, _outside_the_alphabet(inputs))
    decode, columns = inputs.coder.decoder(), []
    yield spelled("".join(map(decode, tokens)))
    start = inputs.template(texts=1)[0] if isinstance(inputs, ModelText) else []  # such as Llama's <s>
    for column in generate_tokens(
        run.model.to(run.device), torch.tensor([start + tokens] * options.samples), options.tokens, choose, len(start)
    ):
        columns.append(column)
        yield spelled(decode(column[0]))
    yield decode(None)
    for others in list(zip(*columns, strict=True))[1:]:
        yield "\n\n" + spelled(inputs.coder.decode([*tokens, *others]))


@torch.inference_mode()
def generate_tokens(
    model: Model, prompts: Tensor, count: int, choose: Callable[[Tensor], Tensor], marks: int = 0
) -> Iterator[list[int]]:
    """Yield the next token of each of the `prompts`, (B, L), `count` times.

    The first `marks` tokens, such as Llama's <s>, are put at the start of every context window.
    """
    device, start = model.device, prompts.shape[1]
    tokens, first, read, state = torch.cat([prompts, prompts.new_empty(len(prompts), count)], dim=1), 0, 0, None
    for length in range(start, start + count):
        if (new_first := first_to_read(length, model.task.seq_len)) != first:
            first, read, state = new_first, new_first, None
        chunk = tokens[:, read:length]
        if state is None and first:
            chunk = torch.cat([tokens[:, :marks], chunk[:, marks:]], dim=1)
        y, state = model.backbone.step(model.encoder(chunk.to(device)), state)
        chosen = choose(model.head(y[:, -1]).cpu())
        tokens[:, length], read = chosen, length
        yield chosen.tolist()


def chooser(options: Options, forbidden: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Return a function that draws a token for each row of logits. It never draws one that is `forbidden`."""
    generator = generator_for(options.seed, "generate")

    def choose(logits: Tensor) -> Tensor:
        if not logits.isfinite().all():
            raise InputError("The model's logits are not finite. Its training may have diverged.")
        if forbidden is not None:
            logits = logits.masked_fill(forbidden, -torch.inf)
        if not options.temperature:
            return logits.argmax(1)
        logits, tokens = logits.double().topk(min(options.top_k or logits.shape[1], logits.shape[1]))
        probabilities = ((logits - logits[:, :1]) / options.temperature).softmax(1)
        return tokens.gather(1, torch.multinomial(probabilities, 1, generator=generator))[:, 0]

    return choose


def _outside_the_alphabet(inputs: Text) -> Tensor | None:
    """Mark the tokens that a run on DNA, RNA or proteins must not generate."""
    if not inputs.letters:
        return None
    alphabet, texts = set(ALPHABETS[inputs.letters]), (inputs.coder.decode([token]) for token in range(inputs.vocab))
    return torch.tensor([not text or not set(text) <= alphabet for text in texts])
