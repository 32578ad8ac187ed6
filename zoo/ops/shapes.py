"""Check the tensors that users pass to an op."""

from collections.abc import Sequence

from torch import Tensor

from zoo.utils.errors import InputError


def check_signal(name: str, tensor: Tensor, axes: str) -> None:
    """Refuse all but a float tensor with these axes, such as "batch, length, channels", none of which is empty."""
    if (
        not isinstance(tensor, Tensor)
        or tensor.ndim != axes.count(",") + 1
        or not tensor.is_floating_point()
        or tensor.numel() == 0
    ):
        raise InputError(f"{name} must be a float tensor ({axes}) that is not empty, not {describe(tensor)}.")


def check_shapes(
    signal: Tensor, about: str, *, may_share: bool = False, **expected: tuple[Tensor | None, Sequence[int]]
) -> None:
    """Refuse a tensor that is not float, not on the signal's device, or not of its shape. None passes.

    `about` says how the signal was read, since the fault may lie there. Where tensors `may_share`, any axis may be 1.
    """
    for name, (tensor, shape) in expected.items():
        if tensor is None:
            continue
        fits = isinstance(tensor, Tensor) and tensor.ndim == len(shape) and tensor.is_floating_point()
        if not fits or any(
            size != wanted and (size != 1 or not may_share) for size, wanted in zip(tensor.shape, shape, strict=True)
        ):
            shared = ", with size 1 along any axis that it shares" if may_share else ""
            raise InputError(
                f"{name} must be a float tensor {tuple(shape)}{shared}, not {describe(tensor)}. "
                f"That follows from {about}, which is {tuple(signal.shape)}."
            )
        if tensor.device != signal.device:
            raise InputError(f"{name} is on {tensor.device}, and the other inputs are on {signal.device}.")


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


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
