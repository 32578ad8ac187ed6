"""Define the base classes of mixers, and the contract that every mixer keeps."""

import inspect
from abc import ABC, abstractmethod
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ess import Realization
from zoo.mixers.decoding import Cache, Chunk, Slot
from zoo.mixers.decoding.state import Constants
from zoo.mixers.decoding.structures import advance
from zoo.mixers.execute import apply_operator
from zoo.mixers.layers.fast_call import fast_call
from zoo.mixers.layers.masking import join_masks, masked_readout, zero_padding
from zoo.mixers.layers.packing import per_sequence
from zoo.mixers.realized import padding_trial, passes, per_span, with_lasting_taps, with_masks
from zoo.ops.dispatch.op import BackendName
from zoo.ops.precision import is_autocast
from zoo.ops.shapes import as_bool_mask
from zoo.utils.errors import InputError, check_choice, check_positive

SEQ_LEN = 1024
BACKEND_NAMES = get_args(BackendName)
STATE_OPTIONS = ("heads", "groups", "state_size", "widths", "gate", "rotary", "window", "order", "min_prefix")


class Mixer(nn.Module):
    """Every mixer derives from this class. A subclass needs one method.

    With `realize(x)`, which returns an `ess.Realization`, it gets `forward` on the fast ops, masks, decoding and an
    audit. Or it defines `forward(x)`, from (B, L, D) to (B, L, D). To serve padded batches, that also takes `mask`:
    (B, L) bool, True on real tokens.

    Args:
        dim: The number of channels in and out.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: Whether a position sees only itself and the past. An encoder wants False.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.forward is Mixer.forward and (realize := getattr(cls, "realize", None)):
            setattr(cls, "realize", with_masks(realize))  # noqa: B010 (a mixer need not have one)

    def __init__(self, dim: int, seq_len: int = SEQ_LEN, causal: bool = True) -> None:
        super().__init__()
        check_positive(dim=dim, seq_len=seq_len)
        self.dim, self.seq_len, self.causal = dim, seq_len, causal

    def reset_parameters(self) -> None:
        """Initialise the mixer's own tensors. As in torch, each submodule resets its own."""

    def forward(self, x: Tensor, mask: Tensor | None = None, *, slot: Slot | None = None) -> Tensor:
        """Apply the operators that `realize` gives. `slot` is how `step` passes its state."""
        if not hasattr(self, "realize"):
            raise InputError(f"The mixer {type(self).__name__} must define realize or forward.")
        if slot is not None:
            return self._decode(x, mask, slot)
        mask = self._check_input(x, mask)
        if mask is None or passes(self, padding_trial):
            return self._realized(x, mask)
        return per_span(self._realized, x, mask)

    def step(self, x: Tensor, state: Any = None, mask: Tensor | None = None) -> tuple[Tensor, Any]:
        """Return the output for the next chunk of a sequence, (B, n, D), and a new state. The first state is None.

        `mask`, (B, n), is that of the chunk, as for prompts that are padded on the left. Where the operators cannot
        carry a state, this keeps every input and runs `forward` on them all.
        """
        if self._operators_decode():
            slot = Slot(state)
            return self(x, mask, slot=slot), slot.state
        cache, mask = self._check_step(x, state, mask, type(self).__name__)
        inputs = torch.cat([cache.carried.get("inputs", cache.samples), x], dim=1)
        mask = join_masks(cache.carried.get("mask"), cache.position, mask, x.shape[1])
        y = call_with_mask(self, inputs, mask)
        return y[:, -x.shape[1] :], cache._replace(position=inputs.shape[1], carried={"inputs": inputs, "mask": mask})

    def _operators_decode(self) -> bool:
        return type(self).forward is Mixer.forward and passes(self, _decoding_trial)

    def _realized(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self._mix(self.realize(x, mask))  # type: ignore[operator]

    def _of_chunk(self, x: Tensor, mask: Tensor | None, chunk: Chunk) -> Realization:
        return with_lasting_taps(self, self.realize(x, mask), x, chunk)  # type: ignore[operator]

    def _mix(self, realization: Realization) -> Tensor:
        branches = realization.branches.items()
        return realization.readout({name: apply_operator(*branch, backend_of(self)) for name, branch in branches})

    def _decode(self, x: Tensor, mask: Tensor | None, slot: Slot) -> Tensor:
        state = slot.state
        is_fresh = not (isinstance(state, Cache) and state.constants is not None and state.constants.holds_for(self))
        constants, mixer_type = (
            (Constants(self), self._mixer_type()) if is_fresh else (state.constants, state.mixer_type)
        )
        cache, mask = self._check_step(x, state, mask, mixer_type)
        if mask is not None and mask.is_cpu and mask.all():  # as for each token after a padded prompt
            mask = None
        carried = cache.carried
        if is_fresh and torch.is_grad_enabled():  # autograd cannot save what was made in inference mode
            carried = tree_map_only(Tensor, lambda tensor: tensor.clone() if tensor.is_inference() else tensor, carried)
        chunk = Chunk(cache.position, carried, constants, is_fresh)
        y = self._advance(zero_padding(x, mask), mask, chunk)
        slot.state = Cache(mixer_type, cache.position + x.shape[1], cache.samples, chunk.after, chunk.constants)
        return zero_padding(y, mask)

    def _advance(self, x: Tensor, mask: Tensor | None, chunk: Chunk) -> Tensor:
        """Return the outputs for a chunk, and leave the new states in `chunk.after`."""
        realization, mixed = self._of_chunk(x, mask, chunk), {}
        for name, (op, values) in realization.branches.items():
            mixed[name], chunk.after[name] = advance(op, values, chunk.before.get(name), chunk, backend_of(self))
        return realization.readout(mixed)

    def _mixer_type(self) -> str:
        """Name the class, and the options that decide what its state means."""
        options = [f"{name}={getattr(self, name)}" for name in STATE_OPTIONS if hasattr(self, name)]
        taps = [module.kernel_size[0] for module in self.modules() if isinstance(module, nn.Conv1d)]
        return f"{type(self).__name__}({', '.join([*options, f'short_conv={taps}'])})"

    def _check_step(self, x: Tensor, state: Any, mask: Tensor | None, mixer_type: str) -> tuple[Cache, Tensor | None]:
        """Return the cache to go on from, and the mask as bool."""
        if not self.causal:
            raise InputError(f"step needs causal=True, and this {type(self).__name__} reads later tokens.")
        mask = self._check_input(x, mask)
        if state is None:
            return Cache(mixer_type, 0, x.new_empty(len(x), 0, self.dim), {}), mask
        if not isinstance(state, Cache) or state.samples.shape[::2] != x.shape[::2]:
            raise InputError(f"state must be None, or what step last returned for this batch of {len(x)}.")
        if state.mixer_type != mixer_type:
            raise InputError(
                f"This state comes from {state.mixer_type}, and {mixer_type} cannot continue from it. "
                "Pass state=None to start a new sequence."
            )
        return state, mask

    def _check_input(self, x: Tensor, mask: Tensor | None) -> Tensor | None:
        """Check the shapes of `x` and the mask, and return the mask as bool."""
        if x.ndim != 3 or x.shape[2] != self.dim or x.shape[1] == 0 or x.shape[0] == 0:
            raise InputError(f"x must be (batch, length, {self.dim}) and not empty, not {tuple(x.shape)}.")
        return as_bool_mask(x, mask)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, seq_len={self.seq_len}, causal={self.causal}"


class StructuredMixer(Mixer, ABC):
    """A StructuredMixer describes its operators, which gives it `forward`, masks, `step` and an audit."""

    _is_redescribed = False

    def __init_subclass__(cls, **options: Any) -> None:
        """Note whether a subclass defines its own operators but no `_forward`.

        A parent's fused `_forward` would ignore those operators, so `forward` then applies them directly.
        """
        super().__init_subclass__(**options)
        if {"_forward", "_featurize", "realize"} & set(vars(cls)):
            cls._is_redescribed = "_forward" not in vars(cls)

    def __init__(self, dim: int, seq_len: int = SEQ_LEN, causal: bool = True, backend: BackendName = "auto") -> None:
        super().__init__(dim, seq_len, causal)
        check_choice("backend", backend, BackendName)
        self.backend = backend

    @property
    def _realize_is_tested(self) -> bool:
        """Tell whether `forward` is this library's own, which our tests hold equal to `realize`.

        An audit then skips its own check, which builds every matrix.
        """
        return type(self).forward.__module__.startswith("zoo.")

    @abstractmethod
    def _featurize(self, x: Tensor, mask: Tensor | None, chunk: Chunk | None = None) -> Realization:
        """Return the operators, values and readout for `x`.

        `x` is zero where masked. The operators take the mask, and drop those values themselves.
        While a sequence is decoded, `x` is its next `chunk`. Pass that on to each `ShortConv` and `LongConv`, count
        positions from `chunk.start`, and compute what depends on the weights alone through `constant`.
        """

    def _forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Compute the mixer's output at the real positions by applying its operators. `x` is zero where masked.

        A mixer overrides this to fuse their gates into its ops. The contract test holds the two equal.
        """
        return self._mix(self._featurize(x, mask))

    def _entries_kept(self, state_size: int) -> dict[str, Any]:
        """Return which entries a smaller state keeps, as an index for each weight that depends on the state size."""
        return {}

    def realize(self, x: Tensor, mask: Tensor | None = None) -> Realization:
        """Return the operators, values and readout that make up `forward`."""
        mask = self._check_input(x, mask)
        return masked_readout(self._featurize(zero_padding(x, mask), mask), mask)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, seq_idx: Tensor | None = None, slot: Slot | None = None
    ) -> Tensor:
        """Map (B, L, D) to (B, L, D), with zeros where `mask` is False.

        Positions mix only within a run of equal `seq_idx`. `slot` is how `step` passes its state.
        """
        if slot is not None:
            return self._decode(x, mask, slot)
        mask = self._check_input(x, mask)
        return self._padded(x, mask) if seq_idx is None else per_sequence(self._padded, x, mask, seq_idx)

    def _operators_decode(self) -> bool:
        return type(self).forward is StructuredMixer.forward  # the operators do not describe a subclass's `forward`

    def _of_chunk(self, x: Tensor, mask: Tensor | None, chunk: Chunk) -> Realization:
        return self._featurize(x, mask, chunk)

    def _padded(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self._is_redescribed:
            return self._mix(self.realize(x, mask))
        return zero_padding(self._forward(zero_padding(x, mask), mask), mask)


def _decoding_trial(mixer: Mixer, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs from chunks of several sizes, and from the whole sequence."""
    slot, chunks = Slot(None), x.split([1, 1, 2, x.shape[1] - 8, 1, 1, 2], dim=1)
    return torch.cat([mixer(chunk, slot=slot) for chunk in chunks], dim=1), mixer(x)


def backend_of(mixer: nn.Module) -> BackendName:
    """Return the backend that a mixer asks for. A user's mixer may mean something else by the word."""
    backend: Any = getattr(mixer, "backend", "auto")
    return backend if backend in BACKEND_NAMES else "auto"


def takes(module: nn.Module, argument: str) -> bool:
    """Test whether the module's `forward` names this argument."""
    return argument in inspect.signature(module.forward).parameters


def takes_mask(module: nn.Module) -> bool:
    parameters = inspect.signature(module.forward).parameters
    return "mask" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def call_with_mask(mixer: Mixer, x: Tensor, mask: Tensor | None) -> Tensor:
    """Call a mixer whose `forward` may take no mask."""
    if takes_mask(mixer):
        return mixer(x, mask=mask)
    if mask is not None:
        raise takes_no_mask(mixer)
    return mixer(x)


def takes_no_mask(mixer: Mixer) -> InputError:
    fix = "Give it the argument mask=None, or define only realize."
    return InputError(
        f"The forward of {type(mixer).__name__} takes no mask, so it cannot serve padding or packing. {fix}"
    )


def per_channel(x: Tensor) -> Tensor:
    """View (B, L, D) as the values of D operators, (B, D, L, 1)."""
    return x.mT[..., None]


def join_channels(*branches: Tensor) -> Tensor:
    """Sum the branches, each (B, D, L, 1), and return the result as (B, L, D)."""
    first, *others = (branch.squeeze(-1).mT for branch in branches)
    return sum(others, first)


def project(linear: nn.Module, x: Tensor, backend: str = "auto") -> Tensor:
    """Apply a projection. `x` may be the result of an operator, with a wider dtype than the weight."""
    own = linear._parameters.get("weight")
    weight: Tensor = next(linear.parameters(), x) if own is None else own  # under an adapter, or quantised
    if weight.dtype != x.dtype and weight.is_floating_point() and not is_autocast(x.device):
        x = x.to(weight.dtype)
    return fast_call(linear, x, backend)
