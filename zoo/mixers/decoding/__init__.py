"""Apply a causal mixer to the next chunk of a sequence, given the state that the chunks before it left.

    structure      what is carried                  cost of a token
    recurrence     the state                        constant
    convolution    every gated value so far         O(log² L), on average
    attention      keys and values, in its window   linear in the past, or in the window

`state` has what is carried, `history` the tensors that grow, and `structures` takes an operator to its own module.
"""

from zoo.mixers.decoding.state import Cache, Chunk, Slot, detached, select_samples

__all__ = ["Cache", "Chunk", "Slot", "detached", "select_samples"]
