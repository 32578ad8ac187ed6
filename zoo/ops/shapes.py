"""Checks of the tensors that users pass to an op."""

from collections.abc import Sequence

from torch import Tensor

from zoo.utils.errors import InputError


def check_signal(name: str, tensor: Tensor, axes: str) -> None:
    """Refuse all but a float tensor with these axes, such as "batch, length, channels", none of which is empty."""
    if tensor.ndim != axes.count(",") + 1 or not tensor.is_floating_point() or tensor.numel() == 0:
        raise InputError(f"{name} must be a float tensor ({axes}) that is not empty, not {describe(tensor)}.")


def check_shapes(like: Tensor, *, may_share: bool = False, **expected: tuple[Tensor | None, Sequence[int]]) -> None:
    """Refuse a tensor that is not float, not on the device of `like`, or not of its shape. None passes.

    Where tensors `may_share`, any axis may have size 1 instead.
    """
    for name, (tensor, shape) in expected.items():
        if tensor is None:
            continue
        sizes = zip(tensor.shape, shape, strict=False)
        fits = tensor.ndim == len(shape) and all(size == wanted or (may_share and size == 1) for size, wanted in sizes)
        if not fits or not tensor.is_floating_point():
            shared = ", with size 1 along any axis that it shares" if may_share else ""
            raise InputError(f"{name} must be a float tensor {tuple(shape)}{shared}, not {describe(tensor)}.")
        if tensor.device != like.device:
            raise InputError(f"{name} is on {tensor.device}, and the other inputs are on {like.device}.")


def as_bool_mask(x: Tensor, mask: Tensor | None, name: str = "mask") -> Tensor | None:
    """Check a mask for `x`, and convert integers. Floats are refused, since an additive mask is 0 where real."""
    if mask is None:
        return None
    if mask.is_floating_point() or mask.shape != x.shape[:2]:
        raise InputError(
            f"{name} must be a bool or integer tensor of shape {tuple(x.shape[:2])}, True or 1 on real tokens, "
            f"not {mask.dtype} {tuple(mask.shape)}."
        )
    return mask.bool()


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"
