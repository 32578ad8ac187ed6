"""Run the forward and backward passes of a linear layer, as three matrix products."""

from torch import Tensor

from zoo.ops.cpu.launching import empty, parts
from zoo.ops.dispatch.op import Inputs, Outputs, Passes
from zoo.ops.launching import cdiv
from zoo.ops.linear import cpu_kernels as kernels
from zoo.ops.linear.cpu_kernels import DEPTH, PANEL, ROW_STEP

MAX_BLOCK_ROWS, MAX_BLOCK_COLUMNS = 8 * ROW_STEP, 6 * PANEL  # a block of the result stays in the second cache


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, *, save: bool) -> tuple[Outputs, Inputs]:
    y = _multiply(x.reshape(-1, x.shape[-1]), weight.T, bias)[0]
    return (y.view(*x.shape[:-1], -1),), ()


def backward(grads: Outputs, saved: Inputs, x: Tensor, weight: Tensor, bias: Tensor | None) -> Inputs:
    dy, dx, dweight, dbias = grads[0].reshape(-1, len(weight)), None, None, None
    if x.requires_grad:
        dx = _multiply(dy, weight)[0].view(x.shape)
    if weight.requires_grad:
        is_by_rows = min(dy.shape) > 1 and dy.is_contiguous()  # the kernel then sums `dy` while it reads it
        dweight, dbias = _multiply(dy.T, x.reshape(-1, x.shape[-1]), with_sums=bias is not None and is_by_rows)
    if bias is not None and bias.requires_grad and dbias is None:
        dbias = dy.sum(0)
    return dx, dweight, dbias


LINEAR = Passes(forward, backward)


def _multiply(
    left: Tensor, right: Tensor, bias: Tensor | None = None, *, with_sums: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return `left @ right + bias`, and if `with_sums` the row sums of `left`, which must then be a transposed view."""
    (rows, inner), columns = left.shape, right.shape[1]
    block_columns = _even_size(columns, MAX_BLOCK_COLUMNS, PANEL)
    column_blocks, wanted = cdiv(columns, block_columns), 2 * parts()
    if inner > rows and bias is None:  # a weight's gradient, which is small, and a sum over many rows
        block_rows = _even_size(rows, MAX_BLOCK_ROWS, ROW_STEP)
        part_size = cdiv(inner, cdiv(wanted, cdiv(rows, block_rows) * column_blocks) * DEPTH) * DEPTH
    else:
        most = min(cdiv(rows * column_blocks, wanted), MAX_BLOCK_ROWS)
        block_rows, part_size = _even_size(rows, most, ROW_STEP), inner
    count = cdiv(inner, part_size)
    result, sums = empty((count, rows, columns)), empty((count, 1, rows)) if with_sums else None
    kernels.multiply(
        left=left,
        right=right,
        bias=bias,
        result=result,
        sums=sums,
        rows=rows,
        columns=columns,
        inner=inner,
        block_rows=block_rows,
        block_columns=block_columns,
        part_size=part_size,
        jobs=count * cdiv(rows, block_rows) * column_blocks,
        scratch=kernels.scratch_size(block_rows),
        work=left.numel() + result.numel(),
    )
    return result[0] if count == 1 else result.sum(0), None if sums is None else sums.sum((0, 1))


def _even_size(total: int, most: int, step: int) -> int:
    """Return the size of about equal blocks of at most `most`, rounded up to `step`."""
    return cdiv(total, cdiv(total, most) * step) * step
