"""Let kernels read and write tensors.

Every index is checked: reads outside a tensor give zeros, and writes there are dropped.
A tensor has up to four axes, and `matrix(tensor, sample, head)` picks its last two. `m[row, column]` is the vector of
the 16 columns from that one on. A tensor may be float32 or bfloat16, and an absent one is empty.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.scratch import Memory, bytes_at, clear, load, memory_at, prefetch
from zoo.ops.cpu.vectors import FLOATS, INTEGERS, LANES, VECTOR, call_llvm, in_all_lanes, pack, transpose, zeros

INDEX, HALVES = ir.IntType(64), ir.VectorType(ir.IntType(16), LANES)

Move = Callable[..., ir.Value]  # `_load` or `_store`


class MatrixFields(NamedTuple):
    """These fields describe the last two axes of a tensor.

    If it `is_transposed`, the axes are swapped here, so that rows are contiguous.
    """

    address: int
    rows: int
    columns: int
    row_bytes: int
    is_bfloat16: int
    is_transposed: int


Matrix = Any  # in annotations, since Python cannot index the fields as a kernel does
MATRIX = types.NamedUniTuple(types.int64, len(MatrixFields._fields), MatrixFields)
PLACE = types.UniTuple(types.int64, 2)


@helper
def matrix(tensor: Any, sample: int, head: int) -> Matrix:
    """Return the matrix of one sample and head. `tensor` holds the address, and then what `launching._layout` gives."""
    rows = tensor[1] if 0 <= sample < tensor[6] and 0 <= head < tensor[8] else 0
    return MatrixFields(
        tensor[0] + sample * tensor[7] + head * tensor[9], rows, tensor[2], tensor[3], tensor[4], tensor[5]
    )


@helper
def flipped(m: Matrix, is_flipped: int) -> Matrix:
    """Reverse the rows of a matrix that is not transposed, if it `is_flipped`."""
    if is_flipped:
        return MatrixFields(
            m.address + (m.rows - 1) * m.row_bytes, m.rows, m.columns, -m.row_bytes, m.is_bfloat16, m.is_transposed
        )
    return m


@helper
def first_rows(m: Matrix, count: int) -> Matrix:
    rows, columns = (m.rows, min(count, m.columns)) if m.is_transposed else (min(count, m.rows), m.columns)
    return MatrixFields(m.address, rows, columns, m.row_bytes, m.is_bfloat16, m.is_transposed)


@helper
def read(m: Matrix, first: int, count: int, column: int, block: Memory) -> None:
    """Copy 16 columns of `count` rows into `block`. From a transposed matrix, `count` is rounded up to 16.

    The processor does not foresee a walk down a column, so this also asks for the next `count` rows, as `write` does.
    """
    if m.is_transposed:
        for row in range(0, count, LANES):
            for lane in range(LANES):
                block[row + lane] = m[column + lane, first + row]
                prefetch(address(m, column + lane, first + row + count))
            block[row] = transpose(load(block, row, LANES))
        return
    start, stop = _rows_inside(m, first, count)
    clear(block, start)
    clear(block + stop, count - stop)
    is_direct = is_plain(m, column, LANES)
    for row in range(start, stop):
        block[row] = memory_at(address(m, first + row, column))[0] if is_direct else m[first + row, column]
        prefetch(address(m, first + row + count, column))


@helper
def write(m: Matrix, first: int, count: int, column: int, block: Memory) -> None:
    """Copy `block` out, as `read` copies it in. For a transposed matrix, that overwrites the block."""
    if m.is_transposed:
        for row in range(0, count, LANES):
            block[row] = transpose(load(block, row, LANES))
            for lane in range(LANES):
                m[column + lane, first + row] = block[row + lane]
                prefetch(address(m, column + lane, first + row + count))
        return
    (start, stop), is_direct = _rows_inside(m, first, count), is_plain(m, column, LANES)
    for row in range(start, stop):
        if is_direct:
            memory_at(address(m, first + row, column))[0] = block[row]
        else:
            m[first + row, column] = block[row]
        prefetch(address(m, first + row + count, column))


@helper
def read_rows(m: Matrix, first: int, count: int, column: int, vectors: int, block: Memory) -> None:
    """Copy `count` rows of so many `vectors` each into `block`, one after the other."""
    (start, stop), is_direct = _rows_inside(m, first, count), is_plain(m, column, vectors * LANES)
    clear(block, start * vectors)
    clear(block + stop * vectors, (count - stop) * vectors)
    for row in range(start, stop):
        source = memory_at(address(m, first + row, column))
        for vector in range(vectors):
            block[row * vectors + vector] = source[vector] if is_direct else m[first + row, column + vector * LANES]
            prefetch(address(m, first + row + count, column + vector * LANES))


@helper
def _rows_inside(m: Matrix, first: int, count: int) -> tuple[int, int]:
    """Return the range of a block's rows that lie inside the matrix."""
    start = min(max(-first, 0), count)
    return start, min(max(m.rows - first, start), count)


@helper
def is_plain(m: Matrix, column: int, columns: int) -> bool:
    """Tell whether these columns are float32 and wholly inside, so that one check serves all rows."""
    return not m.is_bfloat16 and 0 <= column <= m.columns - columns


@helper
def address(m: Matrix, row: int, column: int) -> int:
    return m.address + row * m.row_bytes + (2 if m.is_bfloat16 else 4) * column


@helper
def zero_masked(mask: int, length: int, first: int, count: int, block: Memory) -> None:
    """Zero the rows of `block` whose positions, from `first` on, are padding. `mask` is an address, or 0 for none."""
    for position in range(max(first, 0), min(first + count, length) if mask else 0):
        if not bytes_at(mask)[position]:
            block[position - first] = zeros(1)


@infer_global(operator.getitem)
class _TypeGet(AbstractTemplate):
    def generic(self, kinds: Sequence[Any], keywords: Any) -> Any:
        return VECTOR(MATRIX, PLACE) if kinds[0] == MATRIX and isinstance(kinds[1], types.BaseTuple) else None


@infer_global(operator.setitem)
class _TypeSet(AbstractTemplate):
    def generic(self, kinds: Sequence[Any], keywords: Any) -> Any:
        return types.none(MATRIX, PLACE, VECTOR) if kinds[0] == MATRIX else None


@lower_builtin(operator.getitem, MATRIX, PLACE)
def _get(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    return pack(builder, [_checked(builder, _load, values[0], values[1], FLOATS(None))])


@lower_builtin(operator.setitem, MATRIX, PLACE, VECTOR)
def _set(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    _checked(builder, _store, values[0], values[1], builder.extract_value(values[2], 0))
    return context.get_dummy_value()


def _checked(builder: ir.IRBuilder, move: Move, matrix: ir.Value, place: ir.Value, vector: ir.Value) -> ir.Value:
    """Emit a load or a store. A vector that is not wholly inside the matrix goes to a function of its own."""
    m, (row, column) = MatrixFields(*cgutils.unpack_tuple(builder, matrix)), cgutils.unpack_tuple(builder, place)
    columns = builder.select(builder.icmp_unsigned("<", row, m.rows), m.columns, INDEX(0))
    starts_inside = builder.icmp_signed(">=", column, INDEX(0))
    ends_inside = builder.icmp_signed("<=", builder.add(column, INDEX(LANES)), columns)
    arguments = builder.add(m.address, builder.mul(row, m.row_bytes)), column, m.is_bfloat16, vector
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(builder.and_(starts_inside, ends_inside), likely=True) as (whole, part):
        with whole:
            builder.store(_by_dtype(builder, move, *arguments, lanes=None), result)
        with part:
            builder.store(builder.call(_at_the_edge(builder.module, move), [*arguments, columns]), result)
    return builder.load(result)


def _at_the_edge(module: ir.Module, move: Move) -> ir.Function:
    """Define the LLVM function that loads or stores only the lanes that lie inside a row."""
    signature = ir.FunctionType(FLOATS, [INDEX, INDEX, INDEX, FLOATS, INDEX])
    function = cgutils.get_or_insert_function(module, signature, f"edge{move.__name__}")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        builder, (*arguments, columns) = ir.IRBuilder(function.append_basic_block()), function.args
        first, limit = (in_all_lanes(builder, builder.trunc(n, INTEGERS.element)) for n in (arguments[1], columns))
        lanes = builder.icmp_unsigned("<", builder.add(first, INTEGERS(list(range(LANES)))), limit)
        # With no lane inside, the address may be unmapped, and even a masked move then takes hundreds of cycles.
        with builder.if_then(cgutils.is_null(builder, builder.bitcast(lanes, ir.IntType(LANES)))):
            builder.ret(FLOATS(None))
        builder.ret(_by_dtype(builder, move, *arguments, lanes=lanes))
    return function


def _by_dtype(
    builder: ir.IRBuilder,
    move: Move,
    row: ir.Value,
    column: ir.Value,
    is_bfloat16: ir.Value,
    vector: ir.Value,
    *,
    lanes: ir.Value,
) -> ir.Value:
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(cgutils.is_null(builder, is_bfloat16)) as branches:
        for branch, kind, size in zip(branches, (FLOATS, HALVES), (4, 2), strict=True):
            with branch:
                pointer = builder.inttoptr(builder.add(row, builder.mul(column, INDEX(size))), kind.as_pointer())
                builder.store(move(builder, pointer, kind, lanes, vector), result)
    return builder.load(result)


def _load(builder: ir.IRBuilder, pointer: ir.Value, kind: ir.Type, lanes: ir.Value | None, _: ir.Value) -> ir.Value:
    if lanes is None:
        raw = builder.load(pointer, align=2)
    else:
        raw = call_llvm(builder, _masked("load", kind), kind, pointer, ir.IntType(32)(2), lanes, kind(None))
    return raw if kind == FLOATS else _from_bfloat16(builder, raw)


def _store(
    builder: ir.IRBuilder, pointer: ir.Value, kind: ir.Type, lanes: ir.Value | None, vector: ir.Value
) -> ir.Value:
    raw = vector if kind == FLOATS else _to_bfloat16(builder, vector)
    if lanes is None:
        builder.store(raw, pointer, align=2)
    else:
        call_llvm(builder, _masked("store", kind), ir.VoidType(), raw, pointer, ir.IntType(32)(2), lanes)
    return vector


def _masked(name: str, kind: ir.Type) -> str:
    return f"llvm.masked.{name}.v{LANES}{'f32' if kind == FLOATS else 'i16'}.p0"


def _from_bfloat16(builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(halves, INTEGERS), INTEGERS([16] * LANES)), FLOATS)


def _to_bfloat16(builder: ir.IRBuilder, floats: ir.Value) -> ir.Value:
    """Round to the nearest, and ties to even, as torch does."""
    bits, sixteen = builder.bitcast(floats, INTEGERS), INTEGERS([16] * LANES)
    is_odd = builder.and_(builder.lshr(bits, sixteen), INTEGERS([1] * LANES))
    rounded = builder.lshr(builder.add(builder.add(bits, is_odd), INTEGERS([0x7FFF] * LANES)), sixteen)
    is_nan = builder.fcmp_unordered("uno", floats, floats)
    return builder.trunc(builder.select(is_nan, INTEGERS([0x7FC0] * LANES), rounded), HALVES)
