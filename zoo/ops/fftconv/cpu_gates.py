"""Read and write 16 channels of a signal, multiplied by a gate.

A square of 16 positions that is plain in both tensors is multiplied as it lies, and transposed at most once, all in
registers. Edges, bfloat16 and mixed layouts go by `read` and `write`.
"""

from zoo.ops.cpu.compiling import helper
from zoo.ops.cpu.scratch import Memory, load, load_square, prefetch, store_square
from zoo.ops.cpu.tensors import Matrix, address, is_plain, read, write
from zoo.ops.cpu.vectors import LANES, transpose

BLOCK = 64  # positions that are read or written at a time
BLOCKS = 3 * BLOCK  # vectors at the start of the scratch: two blocks, and one for a gate
AHEAD = 4 * LANES  # positions


@helper
def read_gated(x: Matrix, gate: Matrix, first: int, count: int, column: int, block: Memory, spare: Memory) -> None:
    """Fill `block` with `gate * x`. The gate may be absent."""
    plain = _plain_positions(x, gate, first, count, column)
    for row in range(0, plain, LANES):
        square = load_square(_fetch_ahead(x, first + row, column), x.row_bytes)
        if gate.rows:
            square *= load_square(_fetch_ahead(gate, first + row, column), gate.row_bytes)
        block[row] = transpose(square) if x.is_transposed else square
    if plain < count:
        read(x, first + plain, count - plain, column, block + plain)
        if gate.rows:
            read(gate, first + plain, count - plain, column, spare)
            for row in range(plain, count):
                block[row] *= spare[row - plain]


@helper
def write_gated(y: Matrix, gate: Matrix, first: int, count: int, column: int, block: Memory, spare: Memory) -> None:
    """Write `gate * block`, and leave the block as it is. Either tensor may be absent."""
    if not y.rows:
        return
    plain = _plain_positions(y, gate, first, count, column)
    for row in range(0, plain, LANES):
        square = load(block, row, LANES)
        if y.is_transposed:
            square = transpose(square)
        if gate.rows:
            square *= load_square(_fetch_ahead(gate, first + row, column), gate.row_bytes)
        store_square(_fetch_ahead(y, first + row, column), y.row_bytes, square)
    if plain < count:
        read(gate, first + plain, count - plain if gate.rows else 0, column, spare)
        for row in range(count - plain):
            spare[row] = spare[row] * block[plain + row] if gate.rows else block[plain + row]
        write(y, first + plain, count - plain, column, spare)


@helper
def _plain_positions(x: Matrix, gate: Matrix, first: int, count: int, column: int) -> int:
    """Count the positions that whole squares cover, or return 0 unless those are plain in both tensors."""
    count -= count % LANES
    has_plain_gate = not gate.rows or (gate.is_transposed == x.is_transposed and _holds(gate, first, count, column))
    return count if has_plain_gate and _holds(x, first, count, column) else 0


@helper
def _holds(m: Matrix, first: int, count: int, column: int) -> bool:
    if m.is_transposed:
        return column + LANES <= m.rows and is_plain(m, first, count)
    return 0 <= first <= m.rows - count and is_plain(m, column, LANES)


@helper
def _fetch_ahead(m: Matrix, first: int, column: int) -> int:
    """Return the address of a square, and ask for a later one."""
    own = address(m, column, first) if m.is_transposed else address(m, first, column)
    later = own + AHEAD * (4 if m.is_transposed else m.row_bytes)
    for row in range(LANES):
        prefetch(later + row * m.row_bytes)
    return own
