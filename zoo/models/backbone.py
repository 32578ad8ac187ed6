"""Stack blocks into a backbone."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor, nn

from zoo.mixers import create_mixer
from zoo.mixers.base import SEQ_LEN
from zoo.mixers.decoding import detached, select_samples
from zoo.mixers.layers.fast_call import fast_call
from zoo.mixers.layers.masking import zero_padding
from zoo.models.block import Block
from zoo.ops.shapes import as_bool_mask
from zoo.utils.errors import InputError, check_positive

# A registry name, or a mapping with the `name` and the mixer's options.
MixerSpec = str | Mapping[str, Any]


class BackboneCache(NamedTuple):
    """A BackboneCache is the state that a backbone's `step` returns, with an entry for each block."""

    blocks: tuple[Any, ...]

    def reorder(self, indices: Tensor) -> "BackboneCache":
        """Return the state of these samples, which may repeat, as in a beam search."""
        return select_samples(self, indices)

    def detach(self) -> "BackboneCache":
        """Return the same state without its autograd history."""
        return detached(self)


class Backbone(nn.Module):
    """A Backbone applies a stack of blocks and a final norm, (B, L, D) -> (B, L, D).

    Args:
        mixer: A registered name, or a mapping with a `name` and options. A list of those makes a hybrid, which repeats
            the list up to `depth`.
        dim: The width of the model.
        depth: The number of blocks. None is the length of a hybrid's list, and at least 2.
        seq_len: The usual sequence length. Longer inputs work too: this only sets the time scale of implicit filters.
        causal: The direction of every mixer. None leaves each its default, which for most is causal.
        **block_options: The options of `Block`, which every block gets.
    """

    def __init__(
        self,
        mixer: MixerSpec | Sequence[MixerSpec],
        *,
        dim: int = 64,
        depth: int | None = None,
        seq_len: int = SEQ_LEN,
        causal: bool | None = None,
        **block_options: Any,
    ) -> None:
        super().__init__()
        specs = as_specs(mixer)
        check_positive(depth=depth)
        depth = depth or max(len(specs), 2)
        if depth < len(specs):
            raise InputError(f"A hybrid of {len(specs)} mixers needs a depth of at least {len(specs)}, not {depth}.")
        shared = {"dim": dim, "seq_len": seq_len} | ({} if causal is None else {"causal": causal})
        self.dim = dim
        self.blocks = nn.ModuleList()
        for layer in range(depth):
            options: dict[str, Any] = shared | specs[layer % len(specs)]
            if options["dim"] != dim:
                raise InputError(f"Every mixer must have the backbone's dim, {dim}, not {options['dim']}.")
            self.blocks.append(Block(create_mixer(options.pop("name"), **options), **block_options))
        self.norm = deepcopy(self.blocks[-1].get_submodule("mixer_norm"))  # a new one of the blocks' kind

    def forward(self, x: Tensor, mask: Tensor | None = None, *, seq_idx: Tensor | None = None) -> Tensor:
        mask = as_bool_mask(x, mask)
        return self.run_blocks(x, mask, lambda index, block, x: block(x, mask, seq_idx=seq_idx))

    def step(self, x: Tensor, state: Any = None, mask: Tensor | None = None) -> tuple[Tensor, BackboneCache]:
        """Return the output for the next chunk of a sequence, (B, n, D), and a new state. The first state is None."""
        if state is not None and (not isinstance(state, BackboneCache) or len(state.blocks) != len(self.blocks)):
            raise InputError("state must be None, or what this backbone's step last returned.")
        mask = as_bool_mask(x, mask)
        states = list(state.blocks) if state else [None] * len(self.blocks)

        def step_block(index: int, block: Block, x: Tensor) -> Tensor:
            y, states[index] = block.step(x, states[index], mask)
            return y

        y = self.run_blocks(x, mask, step_block)
        return y, BackboneCache(tuple(states))

    def mixers(self) -> dict[int, nn.Module]:
        """Return the mixers by the number of their layer."""
        return {number: block.get_submodule("mixer") for number, block in enumerate(self.blocks)}

    def run_blocks(self, x: Tensor, mask: Tensor | None, call: Callable[[int, Any, Tensor], Tensor]) -> Tensor:
        """Take `x` through each block by `call(index, block, x)`, and then through the final norm."""
        for index, block in enumerate(self.blocks):
            x = call(index, block, x)
        return zero_padding(fast_call(self.norm, x, getattr(self.blocks[-1], "backend", "auto")), mask)


def as_specs(mixer: MixerSpec | Sequence[MixerSpec]) -> list[dict[str, Any]]:
    listed = mixer if isinstance(mixer, Sequence) and not isinstance(mixer, str) else [mixer]
    specs = [{"name": spec} if isinstance(spec, str) else spec for spec in listed]
    if not specs or not all(isinstance(spec, Mapping) and "name" in spec for spec in specs):
        raise InputError(
            "A mixer is a registered name, such as 'orchid', a mapping with a 'name' and options, "
            f"or a list of those; got {mixer!r}."
        )
    return [dict(spec) for spec in specs]
