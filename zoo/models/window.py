"""Decide how many tokens a language model reads once a text has outgrown the length that it was trained on."""


def tokens_to_read(length: int, window: int) -> int:
    """Return how many of a text's last tokens the next one is predicted from.

    Training has set no filter tap beyond `window`. So a text that outgrows it is read afresh from the last half of
    the window, and that state serves until the window is full again.
    """
    if length <= window:
        return length
    half = max(window // 2, 1)
    return half + (length - window - 1) % (window - half + 1)


def first_to_read(length: int, window: int) -> int:
    """Return the position of the first token that is read. A state stays valid for as long as that stays the same."""
    return length - tokens_to_read(length, window)
