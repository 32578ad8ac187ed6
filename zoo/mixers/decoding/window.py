"""Generating past the length that a model was trained on, where it has set no filter tap and seen no position."""


def first_read(length: int, window: int) -> int:
    """Return the first of `length` tokens that the model reads.

    Past the window it starts afresh from about the last half, and that state then lasts for half a window of tokens.
    """
    stride = max(window // 2, 1)
    return max(-(-(length - window) // stride), 0) * stride
