"""Prepare the work that is timed: a training step, reading a prompt, and decoding tokens after it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zoo.bench.options import Phase
from zoo.mixers import Mixer
from zoo.utils.profiling import both_passes, check_close, now, peak_bytes

DECODED_TOKENS = 256  # a convolution does its larger products only now and then, so a mean needs many
DECODING_SECONDS = 1  # a mixer that would take longer over them decodes fewer
FEW_TOKENS = 4
MAX_DRIFT = 1 / 8
CHECKED_LENGTH = 64


class Work(NamedTuple):
    """A Work holds a call that has been checked and warmed up, and is ready to be timed."""

    call: Callable[[], object]
    positions: int  # that one call takes in each sequence
    peak_bytes: int
    seconds: float  # roughly, for one pass over the whole input


def training_step(
    forward: Callable[[Tensor], Tensor], x: Tensor, weights: Sequence[Tensor], dtype: torch.dtype
) -> Callable[[], list[Tensor]]:
    """Return a call that gives the output, and the gradients of the input and the weights."""

    def in_dtype() -> Tensor:
        with _autocast(x.device, dtype):
            return forward(x)

    leaves = [leaf for leaf in (x, *weights) if leaf.requires_grad]
    return partial(both_passes, in_dtype, leaves, torch.randn_like(x, dtype=dtype))


def training(mixer: Mixer, x: Tensor, dtype: torch.dtype) -> Work:
    """Prepare a forward and a backward pass."""
    step = training_step(mixer.train(), x.detach().requires_grad_(), list(mixer.parameters()), dtype)
    _check_output(step()[0], x)
    return Work(step, x.shape[1], *_peak_and_seconds(step, x.device))


def prompt(mixer: Mixer, x: Tensor, dtype: torch.dtype) -> Work:
    """Prepare reading all of `x` in one `step`, which gives the state to decode from."""
    read = partial(_decode, mixer.eval(), [x], None, dtype)
    _check_output(read()[0], x)
    return Work(read, x.shape[1], *_peak_and_seconds(read, x.device))


def decoding(mixer: Mixer, x: Tensor, dtype: torch.dtype) -> Work:
    """Prepare decoding one token at a time after the prompt `x`."""
    decoder = _Decoder(mixer.eval(), x, dtype)
    _check_decoding(mixer, x[:, :CHECKED_LENGTH], decoder.tokens[:FEW_TOKENS], dtype)
    _decode(mixer, [x], None, dtype)  # which compiles any kernel that this length needs
    peak, seconds = _peak_and_seconds(partial(decoder.decode, FEW_TOKENS), x.device, prepare=decoder.read_prompt)
    count = FEW_TOKENS
    while count < DECODED_TOKENS:
        start = now()
        decoder.decode(count)
        if 4 * (now() - start) > DECODING_SECONDS:
            break
        count *= 4
    return Work(partial(decoder.decode, count), count, peak, seconds)


class _Decoder:
    """A _Decoder decodes again and again near the end of one prompt, which it reads only once.

    Going back to an earlier state makes a mixer copy its past, which real decoding does not. So this goes on from its
    last state, until the sequence has grown by `MAX_DRIFT` of the prompt.
    """

    def __init__(self, mixer: Mixer, x: Tensor, dtype: torch.dtype) -> None:
        self.mixer, self.x, self.dtype = mixer, x, dtype
        self.tokens = list(torch.randn(DECODED_TOKENS, len(x), 1, x.shape[2], device=x.device))

    def read_prompt(self) -> None:
        self.after_prompt = _decode(self.mixer, [self.x], None, self.dtype)[1]
        self.state, self.decoded = self.after_prompt, 0

    def decode(self, count: int) -> None:
        if self.decoded + count > MAX_DRIFT * self.x.shape[1]:
            self.state, self.decoded = self.after_prompt, 0
        self.state = _decode(self.mixer, self.tokens[:count], self.state, self.dtype)[1]
        self.decoded += count


PHASES: dict[Phase, Callable[[Mixer, Tensor, torch.dtype], Work]] = {
    "training": training,
    "prompt": prompt,
    "decoding": decoding,
}


def _decode(mixer: Mixer, chunks: Sequence[Tensor], state: Any, dtype: torch.dtype) -> tuple[Tensor, Any]:
    with torch.no_grad(), _autocast(chunks[0].device, dtype):
        for chunk in chunks:
            y, state = mixer.step(chunk, state)
    return y, state


def _check_decoding(mixer: Mixer, start: Tensor, tokens: Sequence[Tensor], dtype: torch.dtype) -> None:
    with torch.no_grad(), _autocast(start.device, dtype):
        expected = mixer(torch.cat([start, *tokens], dim=1))[:, -1:]
    decoded = _decode(mixer, [start, *tokens], None, dtype)[0]
    if not torch.equal(decoded, expected):  # a mixer may start with all its outputs at 0
        check_close("Compared with forward, step", decoded, expected, 1e-3 if dtype == torch.float32 else 0.1)


def _check_output(y: Tensor, x: Tensor) -> None:
    if y.shape != x.shape:
        raise RuntimeError(f"The output has the shape {tuple(y.shape)}, and the input {tuple(x.shape)}.")
    if not y.isfinite().all():
        raise RuntimeError("The output is not finite, so its time means nothing.")


def _peak_and_seconds(
    work: Callable[[], object], device: torch.device, prepare: Callable[[], object] = lambda: None
) -> tuple[int, float]:
    """Return the peak bytes of `work`, and the seconds that `prepare` and `work` take together.

    Each call is timed from inside the profiler, since the profiler takes long to start and to stop.
    """
    seconds: list[float] = []

    def timed(call: Callable[[], object]) -> None:
        start = now()
        call()
        seconds.append(now() - start)

    return peak_bytes(partial(timed, work), device, prepare=partial(timed, prepare)), sum(seconds)


def _autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
