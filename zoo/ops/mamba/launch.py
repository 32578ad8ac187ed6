"""Launch the Triton kernels of Mamba's scan. The arguments are those of `reference.fused`.

With too few channels to fill a GPU, time is cut into segments. A first launch then finds what each segment adds to the
state, `carry_` joins those, and the second launch starts each segment from its true state.
"""

from typing import Any

import torch
from torch import Tensor

from zoo.ops.carry import carry_
from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.launching import cdiv, next_power_of_2, rows
from zoo.ops.mamba import kernels

MIN_PROGRAMS = 1024  # warps. With fewer than half as many, segments pay for their second launch
MIN_SEGMENT = 256
STEPS, WARP_STATES = 8, 256


def forward(u: Tensor, *inputs: Any, save: bool, **options: Any) -> tuple[Outputs, Inputs]:
    *features, state = inputs
    run = _Launcher(u, *features, **options)
    initial, decays = None if state is None else state.float().contiguous()[None], None
    if run.segments > 1:
        initial, decays = run.empty_states(run.segments + 1), run.empty_states(run.segments)
        initial[0] = 0 if state is None else state
        run.launch(kernels.forward, None, None, initial[1:], decays, None)
        carry_(initial, decays)
    y, final = u.new_empty(u.shape), run.empty_states(run.segments)
    checkpoints = run.empty_states(cdiv(u.shape[1], STEPS)) if save else None
    run.launch(kernels.forward, initial, y, final, None, checkpoints)
    return (y, final[-1]), (checkpoints, decays)


def backward(grads: Outputs, saved: Any, u: Tensor, *inputs: Any, **options: bool) -> Inputs:
    (checkpoints, decays), (delta, A, B, C, D, z, state) = saved, inputs
    run = _Launcher(u, delta, A, B, C, D, z, **options)
    dy, dfinal = rows(grads[0]), grads[1].contiguous()[None]
    if run.segments > 1:
        dstates = run.empty_states(run.segments + 1)
        dstates[-1] = grads[1]
        run.launch(kernels.backward, checkpoints, dy, None, dstates[:-1], *[None] * 7)
        dfinal = carry_(dstates, decays, reverse=True)[1:]

    du, ddelta, dz = (None if tensor is None else tensor.new_empty(u.shape) for tensor in (u, delta, z))
    dinitial, dA = run.empty_states(run.segments), run.empty_states(run.segments)
    in_parts = A.shape[1] <= kernels.MAX_STATES_IN_PARTS.value
    dB, dC = (dA.new_empty(run.blocks, *B.shape) if in_parts else dA.new_zeros(1, *B.shape) for _ in range(2))
    dD = None if D is None else dA.new_empty(dA.shape[:-1])
    run.launch(kernels.backward, checkpoints, dy, dfinal, dinitial, du, ddelta, dz, dA, dB, dC, dD)
    return (
        *(du, ddelta, dA.sum((0, 1)).to(A.dtype), dB.sum(0).to(B.dtype), dC.sum(0).to(C.dtype)),
        None if dD is None else dD.sum((0, 1)).to(D.dtype),
        dz,
        None if state is None else dinitial[0].to(state.dtype),
    )


SCAN = Passes(forward, backward, saves=True)


class _Launcher:
    def __init__(
        self,
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None,
        z: Tensor | None,
        *,
        softplus: bool,
        reverse: bool,
    ) -> None:
        (batch, length, width), states = u.shape, max(next_power_of_2(A.shape[1]), 2)
        channels = min(max(WARP_STATES // states, 1), next_power_of_2(width))
        self.blocks = cdiv(width, channels)
        wanted = max(min(MIN_PROGRAMS // (batch * self.blocks), length // MIN_SEGMENT), 1)
        chunks = cdiv(length, wanted * STEPS)
        self.segments, self.shape, self.device = cdiv(length, chunks * STEPS), (batch, *A.shape), u.device
        features = (
            rows(u),
            rows(delta),
            A.contiguous(),
            rows(B),
            rows(C),
            None if D is None else D.contiguous(),
            rows(z),
        )
        self.scan = kernels.Scan(*features, batch, length, width, A.shape[1], chunks)
        self.settings = {"SOFTPLUS": softplus, "REVERSE": reverse, "CHANNELS": channels, "STATES": states}

    def empty_states(self, count: int) -> Tensor:
        return torch.empty(count, *self.shape, dtype=torch.float32, device=self.device)

    def launch(self, kernel: Any, *tensors: Any) -> None:
        programs = self.segments * self.scan.batch * self.blocks
        kernel[(programs,)](self.scan, *tensors, **self.settings, STEPS=STEPS, num_warps=1)
