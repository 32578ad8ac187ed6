"""Treat a block of a function's Jacobian as a linear map, which is applied by autograd and never built.

A product with the transpose is a backward pass. That pass is linear in its cotangent, so differentiating it once more
gives a product with the Jacobian itself. Through a loop over positions that takes quadratic time, so a long loop runs
in forward mode. Where an op has neither derivative, a central difference stands in.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from ess.errors import AuditError
from ess.operators.base import Direction
from ess.spectra.lanczos import Effort, Estimate, estimate

Function = Callable[[Tensor], Tensor]  # from copies of one input, (n, L, D), to (n, L, any width)
Product = Callable[[Tensor], Tensor]

# A round of one step only asks whether the rank is that low, as it is for a small state.
QUICK = Effort(rounds=((64, 32),), probes=8, most_probes=8)
FINE = Effort(rounds=((48, 1), (192, 64)), probes=8, most_probes=8)
THOROUGH = Effort(rounds=((32, 1), (80, 1), (192, 32), (448, 48), (896, 96), (1536, 128)), most_probes=32)

SAME_OUTPUT = 5e-3  # relative. A GPU may round float32 products to TF32
EXACT_MISMATCH, MOST_MISMATCH = 1e-3, 0.2  # between the two products, relative
LONG_LOOP = 512  # positions. Below it, a second backward pass is faster than forward mode
ROUND_OFF = 16  # times the dtype's epsilon: what an FFT leaks across a cut, as a share of the whole gradient


class Jacobian:
    """A Jacobian multiplies vectors by the Jacobian of a function at one input, (L, D).

    A batch of copies of that input serves many vectors at once.
    """

    def __init__(self, function: Function, x: Tensor, effort: Effort, memory: int) -> None:
        if x.dtype not in (torch.float32, torch.float64):
            raise AuditError(f"A Jacobian's spectrum needs float32 or float64, and the input is {x.dtype}.")
        self.function, self.x, self.effort, self.memory = function, x.detach(), effort, memory
        # A bound method would make a cycle, which would keep the graphs alive.
        self._product: Callable[[Jacobian, Tensor], Tensor] = Jacobian._by_second_pass
        saved: list[int] = []

        def count(tensor: Tensor) -> Tensor:
            saved.append(tensor.numel() * tensor.element_size())
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            self._record(1)
        self.output = self._outputs[0].detach()
        self._choose_product(is_long_loop=len(saved) >= len(x) >= LONG_LOOP)
        self._record(max(min(memory // (2 * sum(saved) + 1), effort.probes), 1))
        if not all(is_same_output(own, self.output) for own in self._outputs.detach()):
            raise AuditError("The output differs between copies of one input. Turn dropout off, as model.eval() does.")

    def times(self, tangents: Tensor) -> Tensor:
        """Multiply the Jacobian by tangents, (count, L, D)."""
        return self._in_batches(partial(self._product, self), tangents)

    def transposed_times(self, cotangents: Tensor) -> Tensor:
        """Multiply the Jacobian's transpose by cotangents, (count, L, the output's width)."""
        return self._in_batches(lambda some: _gradient(self._outputs, self._inputs, some), cotangents)

    def _record(self, copies: int) -> None:
        """Build the graphs that every product goes back through."""
        with _differentiable(self.x.device):
            self._inputs = self.x.repeat(copies, 1, 1).requires_grad_()
            self._outputs = self._call(self._inputs)
            if not self._outputs.requires_grad:
                raise AuditError("The output has no gradient. Look for detach or no_grad in the function.")
            if self._product is Jacobian._by_second_pass:
                self._cotangents = torch.zeros_like(self._outputs, requires_grad=True)
                try:
                    self._gradients = _gradient(self._outputs, self._inputs, self._cotangents, create_graph=True)
                except RuntimeError:  # as from a backward pass that leaves torch
                    self._product = Jacobian._by_differences

    def _call(self, inputs: Tensor) -> Tensor:
        outputs = self.function(inputs.clone())  # it may work in place
        if not (isinstance(outputs, Tensor) and outputs.ndim == 3 and outputs.shape[:2] == inputs.shape[:2]):
            got = tuple(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise AuditError(f"The output must be (B, L, width) for the input {tuple(inputs.shape)}, not {got}.")
        if not outputs.is_floating_point():
            raise AuditError(f"The output must hold real numbers, and it is {outputs.dtype}.")
        return outputs

    def _choose_product(self, *, is_long_loop: bool) -> None:
        """Choose the first way to compute `J v` that agrees with the backward pass.

        Each way is checked, because an op that lacks a derivative may silently drop a path.
        """
        everywhere = torch.arange(len(self.x), device=self.x.device)
        whole = Block(self, everywhere, everywhere)
        ways = [self._product, Jacobian._by_forward_mode]
        for way in reversed(ways) if is_long_loop else ways:
            self._product = way
            with suppress(RuntimeError):
                if whole.mismatch(2)[1] <= EXACT_MISMATCH:
                    return
        self._product = Jacobian._by_differences
        if (share := whole.mismatch(2)[1]) > MOST_MISMATCH:
            raise AuditError(f"The gradient is off by {share:.0%} from a finite-difference estimate.")

    def _by_second_pass(self, tangents: Tensor) -> Tensor:
        return _gradient(self._gradients, self._cotangents, tangents)

    def _by_forward_mode(self, tangents: Tensor) -> Tensor:
        with _differentiable(self.x.device), torch.no_grad(), forward_ad.dual_level(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`torch.jit.script`")  # torch loads its own formulas with it
            outputs = self._call(forward_ad.make_dual(self._inputs.detach(), tangents))
            primal, tangent = forward_ad.unpack_dual(outputs)
        return torch.zeros_like(primal) if tangent is None else tangent

    def _by_differences(self, tangents: Tensor) -> Tensor:
        length = torch.finfo(self.x.dtype).eps ** (1 / 3) * (float(self.x.norm()) or 1.0)  # balances the two errors
        step = length / tangents.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
        with _differentiable(self.x.device):  # the function may take another path without gradients
            above, below = (self._call(self._inputs + sign * step * tangents).detach() for sign in (1, -1))
        return (above - below) / (2 * step)

    def _in_batches(self, product: Product, vectors: Tensor) -> Tensor:
        copies = len(self._inputs)
        filled = F.pad(vectors, (0, 0, 0, 0, 0, -len(vectors) % copies))
        return torch.cat([product(some) for some in filled.split(copies)])[: len(vectors)]


class Block:
    """A Block is the part of a Jacobian from the input at some positions to the output at others.

    Vectors are float64 rows.
    """

    def __init__(self, jacobian: Jacobian, rows: Tensor, columns: Tensor) -> None:
        self.jacobian, self.rows, self.columns = jacobian, rows, columns
        self.height, self.width = len(rows) * jacobian.output.shape[1], len(columns) * jacobian.x.shape[1]
        self.device = jacobian.x.device

    @classmethod
    def across(cls, jacobian: Jacobian, real: Tensor, cut: int, direction: Direction) -> "Block":
        """Return the block that crosses a cut, between the positions where `real`, (L,), is True."""
        positions = real.nonzero()[:, 0].to(jacobian.x.device)
        before, after = positions[positions < cut], positions[positions >= cut]
        return cls(jacobian, after, before) if direction == "forward" else cls(jacobian, before, after)

    def apply(self, vectors: Tensor, *, transposed: bool = False) -> Tensor:
        """Multiply the block, or its transpose, by each row of `vectors`."""
        kept = self.columns if transposed else self.rows
        batches = vectors.split(self.jacobian.effort.probes)
        parts = [self._whole_product(some, transposed)[:, kept].flatten(1).double() for some in batches]
        if not (result := torch.cat(parts)).sum().isfinite():
            raise AuditError("The Jacobian is not finite. Look for NaN or overflow in the weights and the inputs.")
        return result

    def is_zero(self) -> bool:
        """Tell whether nothing but round-off crosses. Entropy-ESS ignores scale, so it would count round-off too."""
        gradient = self._whole_product(self._random(self.height, 2), transposed=True)
        share = ROUND_OFF * torch.finfo(gradient.dtype).eps
        return bool(gradient[:, self.columns].norm() < share * gradient.norm() or not gradient.any())

    def mismatch(self, count: int) -> tuple[float, float]:
        """Compare `u · (J v)` with `(Jᵀ u) · v`. Return the error of one entry, and that as a share of an entry."""
        u, v = self._random(self.height + self.width, count).split([self.height, self.width], dim=1)
        by_transpose = self.apply(u, transposed=True) @ v.T
        error = (u @ self.apply(v).T - by_transpose).norm()
        return float(error / count / math.sqrt(self.height * self.width)), float(error / (by_transpose.norm() + 1e-300))

    def estimate(self, seed: int) -> Estimate:
        """Estimate the block's entropy-ESS, as well as the effort, the memory and round-off allow."""
        if self.is_zero():
            return Estimate(0.0, 0.0, [], [], torch.zeros(1, dtype=torch.float64))
        # The floor is about the largest singular value of a matrix whose entries are such errors.
        floor = self.mismatch(4)[0] * (math.sqrt(self.height) + math.sqrt(self.width))
        effort, memory = self.jacobian.effort, self.jacobian.memory // 2  # the graphs take the other half
        return estimate(self, [], False, seed=seed, memory=memory, effort=effort, floor=2 * floor)

    def _whole_product(self, vectors: Tensor, transposed: bool) -> Tensor:
        jacobian = self.jacobian
        like, positions = (jacobian.output, self.rows) if transposed else (jacobian.x, self.columns)
        spread = like.new_zeros(len(vectors), *like.shape)
        spread[:, positions] = vectors.to(like.dtype).unflatten(1, (len(positions), -1))
        return jacobian.transposed_times(spread) if transposed else jacobian.times(spread)

    def _random(self, size: int, count: int) -> Tensor:
        return torch.randn(count, size, generator=torch.Generator().manual_seed(0)).to(self.device, torch.float64)


def at_cuts(
    jacobian: Jacobian, real: Tensor, cuts: list[int], direction: Direction, *, seed: tuple[int, ...]
) -> Tensor:
    """Return the entropy-ESS at each cut and its absolute error, (2, cuts). Both are NaN outside the real tokens."""
    found = torch.full((2, len(cuts)), torch.nan, dtype=torch.float64)
    for slot, cut in enumerate(cuts):
        block = Block.across(jacobian, real, cut, direction)
        if block.height and block.width:
            result = block.estimate(hash((*seed, cut)) % 2**32)  # independent errors average out
            found[0, slot], found[1, slot] = result.entropy, result.entropy_error
    return found


def is_same_output(output: Tensor, expected: Tensor) -> bool:
    """Tell whether two outputs agree up to round-off, where they are finite."""
    return bool((output - expected).nan_to_num().norm() <= SAME_OUTPUT * expected.nan_to_num().norm())


def _gradient(outputs: Tensor, inputs: Tensor, cotangents: Tensor, *, create_graph: bool = False) -> Tensor:
    with _differentiable(inputs.device):
        return torch.autograd.grad(
            outputs, inputs, cotangents, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )[0]


@contextmanager
def _differentiable(device: torch.device) -> Iterator[None]:
    """Turn gradients on, in full precision. Fused attention and recurrences lack the derivatives that are needed."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.cudnn.flags(enabled=False),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        yield
