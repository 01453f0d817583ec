"""The weights that a product asks L2 for while the kernels before it still run, when memory would otherwise idle."""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.ops.cuda.launch import cdiv, pause, prefetch
from forerun.ops.cuda.tiles import Gpu, Tile, shared_memory
from forerun.ops.records import Linear

_MIB = 1 << 20
# A burst of 1 MiB after each such pause is about what memory delivers, so the small kernels' reads find no queue.
_NANOSECONDS_APART = tl.constexpr(250)


class Prefetch(NamedTuple):
    leaders: int  # the programs that fit on the GPU at once; the rest start too late to gain anything
    ahead: int  # bytes of a row
    every: int  # so many rows
    bursts: int


def plan_prefetch(matrix: Linear, tile: Tile, parts: int, rows: int, gpu: Gpu, itemsize: int) -> Prefetch:
    """A product that began with cached weights alone would leave memory idle meanwhile. So most rows are left out."""
    weight, row_tiles = matrix.weight, cdiv(rows, tile.rows)
    total, every, bursts = 6 * _MIB, 3, 1
    if matrix.format == "int4":  # bound by arithmetic
        total, every = 4 * _MIB, 1
    elif matrix.format != "int8" and weight.nbytes >= 32 * _MIB and matrix.inputs <= matrix.outputs and rows <= 64:
        # It has longer to wait than an MLP's second product, which follows the first at once.
        total, bursts = 9 * _MIB, 9
    resident = gpu.processors * max(gpu.shared_memory // (shared_memory(tile, matrix, itemsize) + 1024), 1)
    leading_rows = min(cdiv(resident, row_tiles) * tile.outputs, weight.shape[0] * parts)
    ahead = min(total * every // leading_rows // 128 * 128, weight.nbytes // weight.shape[0] // parts)
    return Prefetch(resident, ahead, every, bursts)


@triton.jit
def prefetch_weights(
    weight: tl.tensor,
    first_output: tl.tensor,
    ahead: tl.tensor,
    STORED: tl.constexpr,
    WORDS: tl.constexpr,
    N: tl.constexpr,
    THREADS: tl.constexpr,
    every: tl.tensor = 1,
    bursts: tl.tensor = 1,
) -> None:
    """Ask for the first `ahead` bytes of one in `every` of N rows of weights."""
    # One item for each thread, or every thread would ask for the same lines.
    item = tl.arange(0, max(THREADS, N))
    line = first_output + item // (item.shape[0] // N)
    size = tl.where((item % (item.shape[0] // N) == 0) & (line < STORED), ahead, 0)
    for burst in range(bursts):
        if burst > 0:
            pause(_NANOSECONDS_APART)
        prefetch(weight + line.to(tl.int64) * WORDS, tl.where(line % (every * bursts) == burst * every, size, 0))
