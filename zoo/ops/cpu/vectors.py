"""Give Numba a type for vectors of 16 floats. LLVM lowers one to an AVX-512 register, two of AVX2 or four of NEON.

A `Tile` is a few vectors, its rows, which stay in registers. Arithmetic broadcasts a number over lanes, and a single
vector over rows. Functions on vectors are traced: they run once, on `Lanes`, while a kernel is compiled.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
FLOATS, INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)

Tile = Any  # in annotations. To Numba it is a `TileType`
Function = TypeVar("Function", bound=Callable[..., Any])


class TileType(types.Type):
    def __init__(self, rows: int) -> None:
        super().__init__(f"tile{rows}")
        self.rows = rows


VECTOR = TileType(1)


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: TileType) -> None:
        super().__init__(manager, kind, ir.ArrayType(FLOATS, kind.rows))


class Lanes:
    """A Lanes stands for one vector while a kernel is compiled. Its operators emit instructions."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def _emit(self, instruction: str, left: "Lanes | float", right: "Lanes | float") -> "Lanes":
        operands = self.like(left).value, self.like(right).value
        return Lanes(self.builder, getattr(self.builder, instruction)(*operands, flags=("contract",)))

    def __add__(self, other: "Lanes | float") -> "Lanes":
        return self._emit("fadd", self, other)

    def __sub__(self, other: "Lanes | float") -> "Lanes":
        return self._emit("fsub", self, other)

    def __rsub__(self, other: float) -> "Lanes":
        return self._emit("fsub", other, self)

    def __mul__(self, other: "Lanes | float") -> "Lanes":
        return self._emit("fmul", self, other)

    def __truediv__(self, other: "Lanes | float") -> "Lanes":
        return self._emit("fdiv", self, other)

    def __rtruediv__(self, other: float) -> "Lanes":
        return self._emit("fdiv", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Lanes":
        return Lanes(self.builder, self.builder.fneg(self.value))

    def __abs__(self) -> "Lanes":
        return self.call("fabs")

    def like(self, other: "Lanes | float") -> "Lanes":
        return other if isinstance(other, Lanes) else Lanes(self.builder, FLOATS([float(other)] * LANES))

    def call(self, name: str) -> "Lanes":
        """Apply one of LLVM's functions of a single vector."""
        return Lanes(self.builder, call_llvm(self.builder, f"llvm.{name}.v{LANES}f32", FLOATS, self.value))

    def if_below(self, limit: "Lanes | float", then: "Lanes | float", otherwise: "Lanes | float") -> "Lanes":
        """Take `then` in the lanes that are below `limit`, and `otherwise` in the rest. NaN is not below anything."""
        is_below = self.builder.fcmp_ordered("<", self.value, self.like(limit).value)
        return Lanes(self.builder, self.builder.select(is_below, self.like(then).value, self.like(otherwise).value))

    def shifted_left(self, bits: int) -> "Lanes":
        """Shift the bits of each float, and read them as a float again."""
        shifted = self.builder.shl(self.builder.bitcast(self.value, INTEGERS), INTEGERS([bits] * LANES))
        return Lanes(self.builder, self.builder.bitcast(shifted, FLOATS))

    def shuffled(self, other: "Lanes", lanes: Sequence[int]) -> "Lanes":
        """Pick lanes from both vectors. Those of `other` count from 16."""
        return Lanes(self.builder, self.builder.shuffle_vector(self.value, other.value, INTEGERS(list(lanes))))


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def in_all_lanes(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    kind = ir.VectorType(number.type, LANES)
    first = builder.insert_element(kind(ir.Undefined), number, INTEGERS.element(0))
    return builder.shuffle_vector(first, first, INTEGERS([0] * LANES))


def pack(builder: ir.IRBuilder, rows: Sequence[ir.Value]) -> ir.Value:
    return cgutils.pack_array(builder, rows, FLOATS)


def unpack(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type) -> list[Lanes]:
    """Return the rows of a tile. A number is one row."""
    if isinstance(kind, TileType):
        return [Lanes(builder, row) for row in cgutils.unpack_tuple(builder, value, kind.rows)]
    return [Lanes(builder, in_all_lanes(builder, context.cast(builder, value, kind, types.float32)))]


def _register(
    function: Callable[..., Any], result: Callable[..., Any], emit: Callable[..., Any], *patterns: Any
) -> None:
    """Let kernels call `function`. `emit` maps each argument's rows to the rows of a tile, or of a tuple of tiles."""
    count = len(patterns[0])  # Numba reads it from the signature of the typer
    typers = {1: lambda a: result(a), 2: lambda a, b: result(a, b), 4: lambda a, b, c, d: result(a, b, c, d)}
    type_callable(function)(lambda context: typers[count])

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        results = emit(*(unpack(context, builder, *pair) for pair in zip(values, signature.args, strict=True)))
        if isinstance(results, tuple):
            tiles = [pack(builder, [row.value for row in rows]) for rows in results]
            return context.make_tuple(builder, signature.return_type, tiles)
        return pack(builder, [row.value for row in results])

    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def _broadcast_type(*kinds: types.Type) -> TileType | None:
    rows = [kind.rows for kind in kinds if isinstance(kind, TileType)]
    return TileType(max(rows)) if rows and set(rows) <= {1, max(rows)} else None


def elementwise(function: Function, arguments: int | None = None) -> Function:
    """Let kernels apply a function of `Lanes` to each row of a tile."""

    def by_rows(*tiles: list[Lanes]) -> list[Lanes]:
        return [function(*(tile[row % len(tile)] for tile in tiles)) for row in range(max(map(len, tiles)))]

    arguments = arguments or function.__code__.co_argcount
    pairs = [(TileType, TileType), (TileType, types.Number), (types.Number, TileType)]
    _register(function, _broadcast_type, by_rows, *(pairs if arguments == 2 else [(TileType,)]))
    return function


def across_rows(result: Callable[..., types.Type]) -> Callable[[Function], Function]:
    """Let kernels call a function that takes each tile as a list of `Lanes`. `result` gives its type from theirs."""

    def register(function: Function) -> Function:
        _register(function, result, function, (TileType,) * function.__code__.co_argcount)
        return function

    return register


for _name in ("add", "sub", "mul", "truediv", "iadd", "isub", "imul"):
    elementwise(getattr(operator, _name), arguments=2)
elementwise(operator.neg, arguments=1)
elementwise(abs, arguments=1)


@intrinsic(prefer_literal=True)
def zeros(typing: Any, rows: Any) -> Any:
    """Return a tile of zeros. `rows` is a constant."""
    empty = [FLOATS([0.0] * LANES)] * rows.literal_value
    return TileType(rows.literal_value)(rows), lambda context, builder, signature, values: pack(builder, empty)


@intrinsic
def first_lanes(typing: Any, tile: Any, count: Any) -> Any:
    """Keep the first `count` lanes of each row, and zero the others."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        limit = in_all_lanes(builder, builder.trunc(values[1], INTEGERS.element))
        kept, rows = (
            builder.icmp_signed("<", INTEGERS(list(range(LANES))), limit),
            unpack(context, builder, values[0], tile),
        )
        return pack(builder, [builder.select(kept, row.value, FLOATS([0.0] * LANES)) for row in rows])

    return tile(tile, types.int64), emit


@intrinsic
def is_zero(typing: Any, vector: Any) -> Any:
    """Tell whether every lane is zero."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
        others = builder.fcmp_unordered("!=", builder.extract_value(values[0], 0), FLOATS([0.0] * LANES))
        return cgutils.is_null(builder, builder.bitcast(others, ir.IntType(LANES)))

    return types.boolean(VECTOR), emit


@elementwise
def sum_lanes(x: Tile) -> Tile:
    """Put the sum of a row's lanes into each of them."""
    for distance in (8, 4, 2, 1):
        x = x + x.shuffled(x, [lane ^ distance for lane in range(LANES)])
    return x


@across_rows(lambda tile: VECTOR)
def sum_rows(rows: Tile) -> Tile:
    """Add the rows of a tile up, in two chains so that the additions overlap."""
    first, *second = (sum(chain[1:], chain[0]) for chain in (rows[::2], rows[1::2]) if chain)
    return [sum(second, first)]


def _interleave(a: Lanes, b: Lanes, distance: int) -> tuple[Lanes, Lanes]:
    """Exchange the lanes of `a` whose number has the bit `distance` with those of `b` that lack it."""
    lower = [LANES + lane - distance if lane & distance else lane for lane in range(LANES)]
    return a.shuffled(b, lower), a.shuffled(b, [lane + distance for lane in lower])


@across_rows(lambda tile: tile)
def transpose(rows: Tile) -> Tile:
    """Transpose a tile of 16 rows."""
    for distance in (8, 4, 2, 1):
        for row in (row for row in range(LANES) if not row & distance):
            rows[row], rows[row + distance] = _interleave(rows[row], rows[row + distance], distance)
    return rows


@across_rows(lambda tile: VECTOR)
def row_sums(rows: Tile) -> Tile:
    """Return the vector whose lane i is the sum of row i, for a tile of 16 rows."""
    for distance in (8, 4, 2, 1):
        rows = [operator.add(*_interleave(rows[row], rows[row + distance], distance)) for row in range(distance)]
    return rows
