"""The delta rule, token by token. A task keeps one tile of a head's state in the first-level cache.

A tile is up to COLUMNS neighbouring columns, stored row by row. A lane is a column, so no sum crosses lanes.
The convolution's inputs are viewed as bytes.
"""

from typing import NamedTuple

from numba import float32, int32

from forerun.ops.cpu.compiler import Array, Pointer, compiled, inlined
from forerun.ops.cpu.vector import LANES, at, fma, full, load, stack, store
from forerun.ops.records import MAX_DEPTH, MAX_WIDTH, Batch, Outcome
from forerun.ops.recurrence import ENTER, MAX_KEY_SIZE, RATES, RESTART, TURN, Heads, Memory, Walk

COLUMNS = 2 * LANES
_TILE = MAX_KEY_SIZE * COLUMNS
_LEVELS = MAX_DEPTH + 1


class _Tile(NamedTuple):
    head: int
    offset: int  # in the head's state
    rows: int
    columns: int
    key: int  # where its key starts among the operands, and its query among the queries
    output: int
    value: int  # among the operands
    rates: int


@compiled
def _tile(heads: Heads, task: int) -> tuple[int, _Tile]:
    """Tasks count through the tiles of a layer, and then again. Returns the number of that round too."""
    rest, tile = divmod(task, (heads.value_size + COLUMNS - 1) // COLUMNS)
    rest, head = divmod(rest, heads.value_heads)
    first, keys, values = tile * COLUMNS, heads.key_heads * heads.key_size, heads.value_heads * heads.value_size
    key, output = head * heads.key_heads // heads.value_heads * heads.key_size, head * heads.value_size + first
    size = heads.key_size, min(COLUMNS, heads.value_size - first)
    return rest, _Tile(head, first * size[0], *size, key, output, keys + output, keys + values + RATES * head)


@compiled
def _step(tile: _Tile, before: Pointer, after: Pointer, line: Pointer, query: Pointer, out: Pointer, on: bool) -> None:
    """Write a token's output, and if the scan goes `on` from it, its state."""
    low, high, key, query = tile.columns, tile.columns - LANES, at(line, tile.key), at(query, tile.key)
    known_low = known_high = read_low = read_high = full(float32, 0)
    for row in range(tile.rows):
        left, right = load(before, row * low, low), load(before, row * low + LANES, high)
        known_low, known_high = fma(key[row], left, known_low), fma(key[row], right, known_high)
        read_low, read_high = fma(query[row], left, read_low), fma(query[row], right, read_high)
    decay, beta, overlap = line[tile.rates], line[tile.rates + 1], line[tile.rates + 2]
    change_low = (load(line, tile.value, low) - known_low * decay) * beta
    change_high = (load(line, tile.value + LANES, high) - known_high * decay) * beta
    store(out, 0, fma(change_low, overlap, read_low * decay), low)
    store(out, LANES, fma(change_high, overlap, read_high * decay), high)
    for row in range(tile.rows if on else 0):
        left, right = load(before, row * low, low), load(before, row * low + LANES, high)
        store(after, row * low, fma(key[row], change_low, left * decay), low)
        store(after, row * low + LANES, fma(key[row], change_high, right * decay), high)


@inlined
def _copy(target: Pointer, source: Pointer, size: int) -> None:
    for start in range(0, size, LANES):
        store(target, start, load(source, start, size - start), size - start)


@compiled
def advance(
    task: int,
    heads: Heads,
    memory: Memory,
    batch: Batch,
    first_entry: int,
    outcome: Outcome,
    inputs: Array,
    operands: Array,
    queries: Array,
    mixed: Array,
) -> None:
    """Commit the rows of the entries from `first_entry` on. With an outcome, commit the pending paths instead.

    Each tile's task also slides its share of the window.
    """
    rest, tile = _tile(heads, task)
    entry, layer = divmod(rest, len(memory.state))
    entry += first_entry
    first, replay = batch.offset[entry], len(outcome.advance) > 0
    count = outcome.advance[entry] if replay else batch.offset[entry + 1] - first
    if count == 0:
        return
    request = batch.request[first]
    to_mark, snapshot = memory.mark[request, 0] - batch.start[entry], memory.mark[request, 1]

    state, unused = at(memory.state, (layer, request, tile.head, tile.offset)), stack(float32, COLUMNS)
    for step in range(count):
        if replay:
            line = query = at(memory.operands, (layer, request, outcome.path[entry, step], 0))
            out = at(unused, 0)
        else:
            line, query = at(operands, (first + step, 0)), at(queries, (first + step, 0))
            out = at(mixed, (first + step, tile.output))
        _step(tile, state, state, line, query, out, step < count)
        if step + 1 == to_mark:
            _copy(at(memory.state, (layer, snapshot, tile.head, tile.offset)), state, tile.rows * tile.columns)

    _, _, behind, size = memory.window.shape
    values = heads.value_heads * heads.value_size
    begin, end = size * tile.output // values, size * (tile.output + tile.columns) // values
    for turn in range(0 if 0 < to_mark <= count else 1, 2):
        target, steps = (request, int(count)) if turn else (snapshot, int(to_mark))
        for tap in range(behind):
            step = steps - behind + tap
            if step < 0:
                source = at(memory.window, (layer, request, steps + tap, begin))
            elif replay:
                source = at(memory.inputs, (layer, request, outcome.path[entry, step], begin))
            else:
                source = at(inputs, (first + step, begin))
            _copy(at(memory.window, (layer, target, tap, begin)), source, end - begin)


@compiled
def explore(task: int, heads: Heads, memory: Memory, batch: Batch, queries: Array, mixed: Array) -> None:
    """Follow each pending tree's route."""
    entry, tile = _tile(heads, task)
    first = batch.offset[entry]
    if first == batch.offset[entry + 1]:
        return
    request = batch.request[first]
    state = committed = at(memory.state, (0, request, tile.head, tile.offset))
    own, unused = at(stack(float32, _TILE), 0), at(stack(float32, COLUMNS), 0)
    for number in range(memory.walk.turns[request]):
        turn = memory.walk.route[request, number]
        line = query = at(memory.operands, (0, request, turn // TURN, 0))
        row, out = first + turn // TURN - batch.place[first], unused
        if row >= first:
            query, out = at(queries, (row, 0)), at(mixed, (row, tile.output))
        if turn & RESTART:
            state = committed
        _step(tile, state, own, line, query, out, turn & ENTER > 0)
        if turn & ENTER:
            state = own


@compiled
def plot(entry: int, walk: Walk, batch: Batch, past_root: int) -> None:
    """Go down to the first row that is left. From there on, take each node's leaves and then one inner child."""
    first, count = batch.offset[entry], batch.offset[entry + 1] - batch.offset[entry]
    if count == 0:
        return
    request, base = batch.request[first], batch.place[first]
    left, inner, lineage = stack(int32, MAX_WIDTH), stack(int32, MAX_WIDTH), stack(int32, _LEVELS)
    for row in range(count):
        parent = batch.parent[first + row] if batch.branch[first + row] > past_root else -1
        walk.parent[request, base + row], left[row], inner[row] = parent, True, False
        if parent >= base:
            inner[parent - base] = True

    turns = 0
    for lowest in range(count):
        if left[lowest]:
            here = node = walk.parent[request, base + lowest]
            levels = 0
            while node >= 0:
                lineage[levels], node = node, walk.parent[request, node]
                levels += 1
            for level in range(levels):
                walk.route[request, turns + level] = lineage[levels - 1 - level] * TURN + ENTER + RESTART * (level == 0)
            turns += levels
            while True:
                onward, flags = -1, RESTART * (here < 0)
                for row in range(lowest, count):
                    if left[row] and walk.parent[request, base + row] == here:
                        if not inner[row]:
                            walk.route[request, turns], left[row] = (base + row) * TURN + flags, False
                            turns += 1
                        elif onward < 0:
                            onward = row
                if onward < 0:
                    break
                here = base + onward
                walk.route[request, turns], left[onward] = here * TURN + ENTER + flags, False
                turns += 1
    walk.first[request], walk.turns[request] = base, turns
