"""From tensors to kernel launches."""

import math
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.fftconv.rows import kernels
from zoo.ops.fftconv.rows.memory import Signal, Spectrum
from zoo.ops.fftconv.rows.plan import Dft, levels, padded, plan_for
from zoo.ops.precision import common_dtype

MIN_PROGRAMS = 1024  # enough to fill a large GPU; past that, a program takes several samples
MAX_SAMPLES = 16
OUTER_COLS = 32


def forward(
    u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str, save: bool
) -> tuple[Outputs, Inputs]:
    dtype = common_dtype(u, pre, post)
    run, y = _Launcher(kind, u, dtype), u.new_empty(u.shape, dtype=dtype)
    z, out = run.split(_signal(u, pre)), _signal(y, post)
    work, programs = run.work(len(weights))
    weights_in = run.weights_in(weights)
    run.inner(kernels.filter_forward, programs, z, weights_in, z if run.outer else out, work)
    run.join(z, out)
    return (y,), ()


def backward(
    grads: Outputs, saved: Inputs, u: Tensor, weights: Tensor, pre: Tensor | None, post: Tensor | None, *, kind: str
) -> Inputs:
    run = _Launcher(kind, u, common_dtype(u, pre, post))
    gated_u, gated_dy = _signal(u, pre), _signal(grads[0], post)
    du = _signal(u.new_empty(u.shape), gated_u.gate)
    dpre = None if pre is None else _signal(pre.new_empty(u.shape), gated_u.data)
    dpost = None if post is None else _signal(post.new_empty(u.shape), gated_dy.data)

    work, programs = run.work(len(weights))
    groups = len(u) // work.samples
    is_partial = groups > len(weights) or kind == "dft"
    dtype = torch.complex64 if kind == "dft" else torch.float32 if is_partial else weights.dtype
    sums = u.new_empty(groups, *weights.shape[1:], dtype=dtype)
    dweights = run.describe(sums)

    z, dz, weights_in = run.split(gated_u), run.split(gated_dy), run.weights_in(weights)
    differentiate = partial(run.inner, kernels.filter_backward, programs, z, dz, weights_in, HAS_DPOST=post is not None)
    if run.outer:  # the parts are filtered in place
        dparts = run.empty_parts(sums) if isinstance(dweights, Signal) else dweights
        differentiate(dz, None, dpost and z, dparts, work, HAS_DPRE=False)
        run.join(dz, du, dpre)
        if dpost:
            run.join(z, dpost)
        if isinstance(dparts, Signal) and isinstance(dweights, Signal):
            run.join(dparts, dweights)
    else:
        differentiate(du, dpre, dpost, dweights, work, HAS_DPRE=pre is not None)

    total = sums.sum(0, keepdim=True) if groups > len(weights) else sums
    total = (total if weights.is_complex() else total.real).to(weights.dtype)
    return du.data, total, dpre.data if dpre else None, dpost.data if dpost else None


FILTER = Passes(forward, backward)


def start(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    kernel[(programs,)](*arguments, **constants, num_warps=constants["ROWS"] // 16)


def _fixed(record: Any, *fields: str) -> Any:
    """Sizes known to the compiler turn masks and addresses into constants, which frees registers."""
    return record._replace(**{field: tl.constexpr(getattr(record, field)) for field in fields})


def _signal(data: Tensor, gate: Tensor | None = None, future: int | None = None) -> Signal:
    """A program reads a whole row, which is fast only where the row is contiguous."""
    signal = Signal(_plain(data), None if gate is None else _plain(gate), data.shape[-1], future)
    return _fixed(signal, "numbers") if signal.numbers.bit_count() == 1 else signal


def _plain(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


class _Launcher:
    """The launches for signals shaped like `u`. Where one tile holds a row, `split` and `join` do nothing."""

    def __init__(self, kind: str, u: Tensor, dtype: torch.dtype) -> None:
        plan = plan_for(kind, u.shape[-1], dtype)
        assert plan is not None
        self.kind, self.plan, (self.batch, self.width, _) = kind, plan, u.shape
        # Tiles are rescaled, so bfloat16 too can multiply in float16, which has three more bits.
        self.outer, self.dft = levels(u.device, kind, plan, torch.float32 if dtype == torch.float32 else torch.float16)
        self.parts_dtype = torch.float32 if dtype == torch.float16 else dtype

    def work(self, weight_samples: int) -> tuple[kernels.Work, int]:
        width = self.width * self.plan.parts
        wanted = 1 if weight_samples > 1 else min(self.batch * width // MIN_PROGRAMS, MAX_SAMPLES)
        samples = max((n for n in range(1, wanted + 1) if self.batch % n == 0), default=1)
        return kernels.Work(width, samples, weight_samples * width, self.plan.size), self.batch // samples * width

    def describe(self, weights: Tensor) -> Signal | Spectrum:
        if self.kind in ("dct", "dft"):
            data = _plain(weights) if self.kind == "dct" else torch.view_as_real(_plain(weights.to(torch.complex64)))
            return _fixed(Spectrum(data, weights.shape[-1], self.plan.parts), "bins", "parts")
        return _signal(weights, future=weights.shape[-1] // 2 if self.kind == "bidirectional" else None)

    def weights_in(self, weights: Tensor) -> Signal | Spectrum:
        described = self.describe(weights)
        return self.split(described) if isinstance(described, Signal) else described

    def empty_parts(self, like: Tensor) -> Signal:
        cols = self.plan.rows * self.plan.cols
        parts = like.new_empty(*like.shape[:-1], self.plan.parts, 2 * cols, dtype=self.parts_dtype)
        return _fixed(Signal(parts, None, 2 * cols, cols), "numbers", "future")

    def split(self, signal: Signal) -> Signal:
        if self.outer is None:
            return signal
        parts = self.empty_parts(signal.data)
        self._outer_pass(self.outer, signal, None, parts, adjoint=False)
        return parts

    def join(self, parts: Signal, signal: Signal, twin: Signal | None = None) -> None:
        if self.outer is not None:
            self._outer_pass(self.outer, signal, twin, parts, adjoint=True)

    def inner(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        rows, cols = self.plan.tile
        constants["KIND"] = self.kind if self.kind in ("dct", "dft") else "taps"
        constants["EVENS_FIRST"] = self.kind == "dct" and self.outer is None
        start(kernel, programs, *arguments, _fixed(self.dft, "rows", "cols"), **constants, ROWS=rows, COLS=cols)

    def _outer_pass(self, outer: Dft, signal: Signal, twin: Signal | None, parts: Signal, *, adjoint: bool) -> None:
        programs = math.prod(signal.data.shape[:-1]) * -(-outer.cols // OUTER_COLS)
        constants = {"ADJOINT": adjoint, "EVENS_FIRST": self.kind == "dct", "ROWS": padded(outer.rows)}
        arguments = signal, twin, parts.data, _fixed(outer, "cols")
        start(kernels.outer_pass, programs, *arguments, **constants, HAS_TWIN=twin is not None, COLS=OUTER_COLS)
