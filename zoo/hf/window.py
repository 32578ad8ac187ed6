"""Choose the inputs of `generate` once a text has outgrown the model's `context_length`."""

from torch import Tensor

from zoo.models.window import first_to_read, tokens_to_read


def fresh_window(length: int, new: int, mask: Tensor | None, window: int) -> tuple[int, Tensor | None] | None:
    """Return how many of the last columns to read from an empty state, and their mask. None keeps the state.

    The state has read all but the last `new` of `length` columns. Each row goes by its own real tokens, so its text
    does not depend on the other rows.
    """
    if length <= window:
        return None
    if mask is None:
        totals, earlier = [length], [length - new]
    else:
        totals, earlier = mask.count_nonzero(1).tolist(), mask[:, : length - new].count_nonzero(1).tolist()
    if [first_to_read(total, window) for total in totals] == [first_to_read(total, window) for total in earlier]:
        return None
    counts = [tokens_to_read(total, window) for total in totals]
    if mask is None:
        return counts[0], None
    from_end = mask.flip(1).cumsum(1).flip(1)
    is_read = mask.bool() & (from_end <= from_end.new_tensor(counts)[:, None])
    width = length - int(is_read.any(0).nonzero()[0])
    return width, is_read[:, -width:]
