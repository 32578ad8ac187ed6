"""Compute short convolutions on a CPU, with what follows them. A job is a run of positions of one sample.

It works on a strip at a time: the columns of 16 channels that the step after the convolution needs together. That is
one column, or one from each of the three streams under gates, or all under a norm.
"""

from typing import Any, NamedTuple

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.launching import AnyInput, Input, Kernel, Mask, Output
from zoo.ops.cpu.maths import sign, silu, silu_slope
from zoo.ops.cpu.scratch import Memory, load
from zoo.ops.cpu.tensors import Matrix, matrix, read, write, zero_masked
from zoo.ops.cpu.vectors import LANES, sum_rows, zeros
from zoo.ops.norm.cpu_rows import ROWS, normalise, normalise_backward
from zoo.ops.shortconv.reference import NORM_EPS

PLAIN, SILU, GATES, NORM = range(4)


class Conv(NamedTuple):
    """These are the arguments of `reference.fused`. `x` is (B, streams, L, D), and `weight` (streams, taps, D).

    Given `dy`, the kernel writes the gradients, and also reads the gradients `dpost` and `dvalues`.
    """

    x: Input
    mask: Mask
    weight: AnyInput
    bias: Input
    gain: Input
    shift: Input
    add: Input
    dy: Input
    dpost: Input
    dvalues: Input
    y: Output
    post: Output
    values: Output
    dx: Output
    sums: Output  # (jobs, streams, taps + 3, D): for the taps, the bias, the gain and the shift
    length: int
    width: int
    taps: int
    past: int
    then: int
    take_abs: bool
    post_gate: int
    run: int
    runs: int
    strip: int  # its columns
    pitch: int  # the vectors of a column in scratch


@Kernel
def convolve(job: int, scratch: Memory, c: Conv) -> None:
    sample, first, pitch, size = job // c.runs, job % c.runs * c.run, c.pitch, c.strip * c.pitch
    xs, hs, grads, weights = scratch, scratch + size, scratch + 2 * size, scratch + 3 * size
    mask, is_backward = c.mask + sample * c.length if c.mask else 0, matrix(c.dy, 0, 0).rows > 0
    # The gradient of an input needs the outputs that read it, which need their own inputs.
    start = first - (c.taps - 1 - c.past) if is_backward else first
    count = -(-(c.run + c.taps - 1) // ROWS) * ROWS if is_backward else c.run
    for left in range(0, 1 if c.then == NORM else c.width, LANES):
        for item in range(c.strip):
            stream, column = (item, left) if c.then == GATES else (0, left + item * LANES)
            x, own_weights = xs + item * pitch, weights + item * pitch
            read(matrix(c.weight, stream, 0), 0, c.taps, column, own_weights)
            read(matrix(c.x, sample, stream), start - c.past, count + c.taps - 1, column, x)
            zero_masked(mask, c.length, start - c.past, count + c.taps - 1, x)
            if c.take_abs:
                for row in range(count + c.taps - 1):
                    x[row] = abs(x[row])
            if c.then != PLAIN or not is_backward:
                _convolve(x, own_weights, matrix(c.bias, 0, 0)[stream, column], c.taps, count, hs + item * pitch)
        if is_backward:
            _back_to_the_convolution(c, job, sample, mask, start, count, left, hs, grads)
            for item in range(c.strip):
                at = item * pitch
                _back_to_the_inputs(c, job, sample, mask, first, left, item, xs + at, weights + at, grads + at, hs + at)
        else:
            _finish(c, sample, mask, first, left, xs, hs, grads)


@helper
def _convolve(x: Memory, weights: Memory, bias: Any, taps: int, count: int, h: Memory) -> None:
    for row in range(0, count, ROWS):
        total = zeros(ROWS) + bias
        for tap in range(taps):
            total += weights[tap] * load(x, row + tap, ROWS)
        h[row] = total


@helper
def _write_real(y: Matrix, mask: int, first: int, count: int, column: int, block: Memory) -> None:
    zero_masked(mask, y.rows, first, count, block)
    write(y, first, count, column, block)


@helper
def _read_real(dy: Matrix, mask: int, first: int, count: int, column: int, block: Memory) -> None:
    read(dy, first, count, column, block)
    zero_masked(mask, dy.rows, first, count, block)


@helper
def _finish(c: Conv, sample: int, mask: int, first: int, left: int, xs: Memory, hs: Memory, spare: Memory) -> None:
    y, pitch = matrix(c.y, sample, 0), c.pitch
    if c.then == GATES:
        inner, values = hs + (1 - c.post_gate) * pitch, hs + 2 * pitch
        for row in range(0, c.run, ROWS):
            values[row] = load(values, row, ROWS) * load(inner, row, ROWS)
        _write_real(y, mask, first, c.run, left, values)
        _write_real(matrix(c.post, sample, 0), mask, first, c.run, left, hs + c.post_gate * pitch)
        if matrix(c.values, sample, 0).rows:
            write(matrix(c.values, sample, 0), first, c.run, left, xs + (2 * pitch + c.past))
    elif c.then == NORM:
        for row in range(0, c.run, ROWS):
            normalise(hs + row, pitch, c.width, True, NORM_EPS)
        add = matrix(c.add, 0, 0)
        for item in range(c.strip):
            h, gain, shift = (
                hs + item * pitch,
                matrix(c.gain, 0, 0)[0, item * LANES],
                matrix(c.shift, 0, 0)[0, item * LANES],
            )
            read(add, first, c.run if add.rows else 0, item * LANES, spare)
            for row in range(c.run):
                h[row] = h[row] * gain + (spare[row] + shift if add.rows else shift)
            _write_real(y, mask, first, c.run, item * LANES, h)
    else:
        if c.then == SILU:
            for row in range(c.run):
                hs[row] = silu(hs[row])
        write(y, first, c.run, left, hs)


@helper
def _back_to_the_convolution(
    c: Conv, job: int, sample: int, mask: int, start: int, count: int, left: int, hs: Memory, grads: Memory
) -> None:
    """Fill `grads` with the gradient of the convolution's results `hs`. The job's own are the first `run` of them."""
    dy, pitch = matrix(c.dy, sample, 0), c.pitch
    if c.then == GATES:
        inner, dvalues = (1 - c.post_gate) * pitch, grads + 2 * pitch
        _read_real(matrix(c.dpost, sample, 0), mask, start, count, left, grads + c.post_gate * pitch)
        _read_real(dy, mask, start, count, left, dvalues)
        for row in range(count):
            grads[inner + row], dvalues[row] = dvalues[row] * hs[2 * pitch + row], dvalues[row] * hs[inner + row]
    elif c.then == NORM:
        sums, gain = matrix(c.sums, job, 0), matrix(c.gain, 0, 0)
        for item in range(c.strip):
            _read_real(dy, mask, start, count, item * LANES, grads + item * pitch)
            grads[item * pitch + count] = zeros(2)  # the sums for the gain and the shift
        for row in range(0, count, ROWS):
            factor = normalise(hs + row, pitch, c.width, True, NORM_EPS)
            for item in range(c.strip):
                at = item * pitch
                rows = load(grads, at + row, ROWS)
                if row < c.run:
                    grads[at + count] += sum_rows(rows * load(hs, at + row, ROWS))
                    grads[at + count + 1] += sum_rows(rows)
                grads[at + row] = rows * gain[0, item * LANES]
            normalise_backward(grads + row, hs + row, pitch, c.width, True, factor)
        for item in range(c.strip):
            write(sums, c.taps + 1, 2, item * LANES, grads + (item * pitch + count))
    else:
        read(dy, start, count, left, grads)
        if c.then == SILU:
            for row in range(count):
                grads[row] *= silu_slope(hs[row])


@helper
def _back_to_the_inputs(
    c: Conv,
    job: int,
    sample: int,
    mask: int,
    first: int,
    left: int,
    item: int,
    x: Memory,
    weights: Memory,
    grad: Memory,
    dx: Memory,
) -> None:
    """Write one column's gradient, and the job's sums for its taps and its bias. `weights` ends up reversed."""
    stream, column = (item, left) if c.then == GATES else (0, left + item * LANES)
    sums, last = matrix(c.sums, job, stream), c.taps - 1
    for tap in range(c.taps + 1):
        total = zeros(ROWS)
        for row in range(0, c.run, ROWS):
            total += load(grad, row, ROWS) * load(x, row + tap, ROWS) if tap < c.taps else load(grad, row, ROWS)
        sums[tap, column] = sum_rows(total)
    for tap in range(c.taps // 2):
        weights[tap], weights[last - tap] = weights[last - tap], weights[tap]
    _convolve(grad, weights, zeros(1), c.taps, c.run, dx)
    if c.take_abs:
        read(matrix(c.x, sample, stream), first, c.run, column, x)
        for row in range(c.run):
            dx[row] *= sign(x[row])
    if stream == 2 and matrix(c.dvalues, sample, 0).rows:
        read(matrix(c.dvalues, sample, 0), first, c.run, column, x)
        for row in range(c.run):
            dx[row] += x[row]
    _write_real(matrix(c.dx, sample, stream), mask, first, c.run, column, dx)
