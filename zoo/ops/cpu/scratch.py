"""Let a kernel address memory directly: a thread's scratch, and our own tables. Nothing here checks an index.

`memory[i]` is its vector i, and `memory + i` what lies from there on. Assigning a tile fills as many vectors as it has.
"""

import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.vectors import FLOATS, LANES, VECTOR, TileType, call_llvm, in_all_lanes, pack, zeros

Memory = Any  # in annotations. To Numba it is `MEMORY`


class MemoryType(types.Type):
    pass


MEMORY = MemoryType("memory")


@register_model(MemoryType)
class _MemoryModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: MemoryType) -> None:
        super().__init__(manager, kind, FLOATS.as_pointer())


def _rows_from(builder: ir.IRBuilder, pointer: ir.Value, first: ir.Value, step: ir.Value, count: int) -> list[ir.Value]:
    start = builder.gep(pointer, [first])
    return [builder.gep(start, [builder.mul(step, step.type(row))]) for row in range(count)]


@type_callable(operator.add)
def _type_offset(context: Any) -> Any:
    return lambda memory, index: MEMORY if memory == MEMORY and isinstance(index, types.Integer) else None


@lower_builtin(operator.add, MEMORY, types.Integer)
def _offset(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    return builder.gep(values[0], [values[1]])


@infer_global(operator.getitem)
class _TypeGet(AbstractTemplate):
    def generic(self, kinds: Sequence[Any], keywords: Any) -> Any:
        return VECTOR(MEMORY, types.int64) if kinds[0] == MEMORY else None


@lower_builtin(operator.getitem, MEMORY, types.int64)
def _get(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    return pack(builder, [builder.load(builder.gep(values[0], [values[1]]), align=4)])


@infer_global(operator.setitem)
class _TypeSet(AbstractTemplate):
    def generic(self, kinds: Sequence[Any], keywords: Any) -> Any:
        return types.none(MEMORY, types.int64, kinds[2]) if kinds[0] == MEMORY else None


@lower_builtin(operator.setitem, MEMORY, types.int64, TileType)
def _set(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    return _store(context, builder, signature, [*values[:2], values[1].type(1), values[2]])


def _store(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
    memory, first, step, tile = values
    rows = cgutils.unpack_tuple(builder, tile)
    for row, pointer in zip(rows, _rows_from(builder, memory, first, step, len(rows)), strict=True):
        builder.store(row, pointer, align=4)
    return context.get_dummy_value()


@intrinsic
def store(typing: Any, memory: Any, first: Any, step: Any, tile: Any) -> Any:
    """Write the rows of a tile `step` vectors apart."""
    return types.none(MEMORY, types.int64, types.int64, tile), _store


@intrinsic(prefer_literal=True)
def load(typing: Any, memory: Any, first: Any, rows: Any, step: Any = 1) -> Any:
    """Return a tile of vectors that lie `step` apart. `rows` is a constant."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        pointers = _rows_from(builder, values[0], values[1], values[3], rows.literal_value)
        return pack(builder, [builder.load(pointer, align=4) for pointer in pointers])

    return TileType(rows.literal_value)(MEMORY, types.int64, rows, types.int64), emit


@intrinsic(prefer_literal=True)
def broadcast(typing: Any, memory: Any, first: Any, rows: Any = 1, step: Any = 1) -> Any:
    """Return a tile in which each row repeats one float. `first` and `step` count floats, and `rows` is a constant."""
    # Numba finds an intrinsic's code by its signature, so that must hold the constant.
    count, constant = (rows.literal_value, rows) if isinstance(rows, types.Literal) else (1, types.int64)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        floats = builder.bitcast(values[0], ir.FloatType().as_pointer())
        pointers = _rows_from(builder, floats, values[1], values[3], count)
        return pack(builder, [in_all_lanes(builder, builder.load(pointer)) for pointer in pointers])

    return TileType(count)(MEMORY, types.int64, constant, types.int64), emit


def _strided(builder: ir.IRBuilder, address: ir.Value, row_bytes: ir.Value, count: int) -> list[ir.Value]:
    starts = [builder.add(address, builder.mul(row_bytes, row_bytes.type(row))) for row in range(count)]
    return [builder.inttoptr(start, FLOATS.as_pointer()) for start in starts]


@intrinsic
def load_square(typing: Any, address: Any, row_bytes: Any) -> Any:
    """Return the tile of 16 rows at an address."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        return pack(
            builder, [builder.load(pointer, align=4) for pointer in _strided(builder, values[0], values[1], LANES)]
        )

    return TileType(LANES)(types.int64, types.int64), emit


@intrinsic
def store_square(typing: Any, address: Any, row_bytes: Any, tile: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        for row, pointer in enumerate(_strided(builder, values[0], values[1], LANES)):
            builder.store(builder.extract_value(values[2], row), pointer, align=4)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, TileType(LANES)), emit


def _pointer_from_an_address(kind: types.Type) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return intrinsic(lambda typing, address: (kind(types.int64), emit))


memory_at = _pointer_from_an_address(MEMORY)
integers_at = _pointer_from_an_address(types.CPointer(types.int64))
bytes_at = _pointer_from_an_address(types.CPointer(types.uint8))


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Prefetch the cache line at an address into the L2 cache. An invalid address is harmless."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        pointer, (is_write, cache, is_data) = (
            builder.inttoptr(values[0], FLOATS.as_pointer()),
            map(ir.IntType(32), (0, 2, 1)),
        )
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, is_write, cache, is_data)
        return context.get_dummy_value()

    return types.none(types.int64), emit


@helper
def clear(memory: Memory, count: int) -> None:
    for index in range(count):
        memory[index] = zeros(1)
