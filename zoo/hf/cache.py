"""Keep a mixer's decoding state in a cache of transformers, in the place of a layer's keys and values."""

from typing import Any, NoReturn

from torch import Tensor, arange
from transformers.cache_utils import Cache, DynamicLayer

from zoo.mixers.decoding import select_samples
from zoo.utils.errors import InputError


class MixerCacheLayer(DynamicLayer):
    is_croppable = False
    state: Any
    length: int

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def step(self, layer: Any, x: Tensor, mask: Tensor | None) -> Tensor:
        """Run `layer.step` on the next chunk, and keep its state."""
        y, self.state = layer.step(x, self.state, **({} if mask is None else {"mask": mask}))
        self.samples, self.length = len(x), self.length + x.shape[1]
        return y

    def reset(self) -> None:
        self.state = None
        self.samples = self.length = 0

    def get_seq_length(self) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(arange(self.samples).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self.state, self.samples = select_samples(self.state, indices), len(indices)

    def crop(self, tokens_to_remove: int) -> NoReturn:
        raise InputError("A mixer's state cannot go back, as assisted generation needs. Use another decoding method.")


def cache_layer(cache: Cache, index: int) -> MixerCacheLayer:
    """Return the cache's entry for a mixer. On first use, it replaces the empty entry that was made for attention."""
    while len(cache.layers) <= index:
        cache.layers.append(DynamicLayer())
    layer = cache.layers[index]
    if not isinstance(layer, MixerCacheLayer):
        refuse_prefix(cache, index)
        if type(layer) is not DynamicLayer:
            raise InputError(f"A mixer needs the default DynamicCache, not one with a {type(layer).__name__}.")
        layer = cache.layers[index] = MixerCacheLayer()
    return layer


def refuse_prefix(cache: Cache, index: int) -> None:
    """Refuse a cache that holds keys and values of attention where a mixer stands."""
    if cache.get_seq_length(index):
        raise InputError(
            "A mixer cannot read keys and values of attention from the cache, as prefix tuning needs. "
            "Use prompt tuning or LoRA, or start with an empty cache."
        )
