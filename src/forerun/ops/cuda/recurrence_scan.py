"""The delta rule, token by token. A program is one warp, which keeps a few columns of a head's state in registers.

A head's state is stored column by column. A program holds it as tiles [COLUMNS, RUN], one for each run of the key, so
that most of a sum stays within a thread. Every kernel takes its steps through `_change` and `_enter`, which spell out
the order of each sum, so the layout that a kernel happens to get cannot change a bit.
"""

import triton
import triton.language as tl

from forerun.ops import recurrence
from forerun.ops.cuda.launch import begin, kernel
from forerun.ops.records import Batch
from forerun.ops.recurrence import Walk

COLUMNS = tl.constexpr(8)
RUN = tl.constexpr(32)
SLID = tl.constexpr(256)  # channels of the window that one program slides
_RATES = tl.constexpr(recurrence.RATES)
_RESTART, _ENTER, _TURN = map(tl.constexpr, (recurrence.RESTART, recurrence.ENTER, recurrence.TURN))


@triton.constexpr_function
def _halvings(count: int) -> int:
    return (count - 1).bit_length()


@triton.constexpr_function
def _runs(size: int) -> int:
    return 1 << ((size - 1) // RUN.value).bit_length()


@triton.jit
def _load_state(at: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """`at` [COLUMNS] points to the start of each column."""
    tiles: tl.tuple = ()
    for first in tl.static_range(0, SIZE, RUN):
        k = first + tl.arange(0, RUN)[None, :]
        tiles += (tl.load(at[:, None] + k, inside[:, None] & (k < SIZE), 0.0),)
    return tiles


@triton.jit
def _store_state(at: tl.tensor, inside: tl.tensor, state: tl.tuple, SIZE: tl.constexpr) -> None:
    for run in tl.static_range(len(state)):
        k = run * RUN + tl.arange(0, RUN)[None, :]
        tl.store(at[:, None] + k, state[run], inside[:, None] & (k < SIZE))


@triton.jit
def _load_runs(at: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """One wide load, halved until the pieces are runs."""
    RUNS: tl.constexpr = _runs(SIZE)
    k = tl.arange(0, RUNS * RUN)
    pieces: tl.tuple = ((tl.load(at + k) if RUNS * RUN == SIZE else tl.load(at + k, k < SIZE, 0.0)),)
    for _ in tl.static_range(_halvings(RUNS)):
        halves: tl.tuple = ()
        for index in tl.static_range(len(pieces)):
            low, high = pieces[index].reshape(2, pieces[index].shape[0] // 2).permute(1, 0).split()
            halves += (low, high)
        pieces = halves
    return pieces


@triton.jit
def _read(runs: tl.tuple, state: tl.tuple) -> tl.tensor:
    """runs @ state. Neighbours are added in pairs, and a sum of two has only one order."""
    total = runs[0][None, :] * state[0]
    for run in tl.static_range(1, len(state)):
        total = tl.fma(runs[run][None, :], state[run], total)
    for _ in tl.static_range(_halvings(RUN)):
        total = tl.sum(total.reshape(COLUMNS, total.shape[1] // 2, 2), 2)
    return total.reshape(COLUMNS)


@triton.jit
def _change(
    state: tl.tuple,
    line: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> tl.tuple:
    """The key, decay, change and query @ key of the token whose operands are at `line`."""
    key = _load_runs(line + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE, KEY_SIZE)
    values = line + KEY_HEADS * KEY_SIZE
    value = tl.load(values + head * VALUE_SIZE + column % VALUE_SIZE)
    rates = tl.load(values + VALUE_HEADS * VALUE_SIZE + head * _RATES + tl.arange(0, _RATES))
    even, odd = rates.reshape(1, 2, 2).split()
    decay, overlap = even.split()
    beta, _ = odd.split()
    return key, decay, (value - decay * _read(key, state)) * beta, overlap


@triton.jit
def _enter(state: tl.tuple, key: tl.tuple, decay: tl.tensor, change: tl.tensor) -> tl.tuple:
    tiles: tl.tuple = ()
    for run in tl.static_range(len(state)):
        tiles += (tl.fma(key[run][None, :], change[:, None], decay[:, None] * state[run]),)
    return tiles


@triton.jit
def _slide(
    target: tl.tensor,
    window: tl.tensor,
    inputs: tl.tensor,
    path: tl.tensor,
    steps: tl.tensor,
    channel: tl.tensor,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    BEHIND: tl.constexpr,
) -> None:
    """Write what the window holds after so many steps."""
    taps: tl.tuple = ()
    for tap in tl.static_range(BEHIND):
        step = steps - BEHIND + tap
        if step < 0:
            source = window + (steps + tap) * CHANNELS
        else:
            source = inputs + (step if path is None else tl.load(path + step)).to(tl.int64) * STRIDE
        taps += (tl.load(source + channel, channel < CHANNELS),)
    tl.debug_barrier()  # the target may be the window itself
    for tap in tl.static_range(BEHIND):
        tl.store(target + tap * CHANNELS + channel, taps[tap], channel < CHANNELS)


@kernel("states", "windows", "inputs", "operands", "queries", "mixed")
def advance(
    states: tl.tensor,
    windows: tl.tensor,
    inputs: tl.tensor,
    operands: tl.tensor,
    queries: tl.tensor,
    mixed: tl.tensor,
    marks: tl.tensor,
    batch: Batch,
    accepted: tl.tensor,
    path: tl.tensor,
    path_stride: tl.tensor,
    first_entry: tl.tensor,
    rows: tl.tensor,
    rows_and_snapshots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    LINE: tl.constexpr,
    PLACES: tl.constexpr,
    STRIDE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Commit the rows of the entries from `first_entry` on, or with a `path` that many `accepted` pending nodes.

    The grid is parts, entries and layers. The parts after the state's slide the window.
    """
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    PARTS: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    begin()
    part, entry, layer = tl.program_id(0), first_entry + tl.program_id(1), tl.program_id(2).to(tl.int64)
    first, start = tl.load(batch.offset + entry), tl.load(batch.start + entry)
    count = tl.load(batch.offset + entry + 1) - first if path is None else tl.load(accepted + entry)
    if count == 0:
        return
    request = tl.load(batch.request + first)
    to_mark = tl.load(marks + 2 * request) - start
    own, snapshot = layer * rows_and_snapshots + request, layer * rows_and_snapshots + tl.load(marks + 2 * request + 1)
    if path is None:
        base = first.to(tl.int64)
    else:
        base = (layer * rows + request) * PLACES
        path += entry * path_stride

    if part >= VALUE_HEADS * PARTS:
        channel = (part - VALUE_HEADS * PARTS) * SLID + tl.arange(0, SLID)
        window, stream = windows + own * (TAPS - 1) * CHANNELS, inputs + base * STRIDE
        if (to_mark > 0) & (to_mark <= count):
            copy = windows + snapshot * (TAPS - 1) * CHANNELS
            _slide(copy, window, stream, path, to_mark, channel, STRIDE, CHANNELS, TAPS - 1)
        _slide(window, window, stream, path, count, channel, STRIDE, CHANNELS, TAPS - 1)
    else:
        head, column = part // PARTS, part % PARTS * COLUMNS + tl.arange(0, COLUMNS)
        output, inside = head * VALUE_SIZE + column, column < VALUE_SIZE
        state = _load_state(states + (own * VALUES + output) * KEY_SIZE, inside, KEY_SIZE)
        for step in tl.range(count, num_stages=STAGES):
            row = base + (step if path is None else tl.load(path + step))
            line = operands + row * LINE
            key, decay, change, overlap = _change(
                state, line, head, column, KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE
            )
            if path is None:
                query = _load_runs(queries + row * KEYS + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE, KEY_SIZE)
                tl.store(mixed + row * VALUES + output, tl.fma(change, overlap, decay * _read(query, state)), inside)
            state = _enter(state, key, decay, change)
            if step + 1 == to_mark:
                _store_state(states + (snapshot * VALUES + output) * KEY_SIZE, inside, state, KEY_SIZE)
        _store_state(states + (own * VALUES + output) * KEY_SIZE, inside, state, KEY_SIZE)


@kernel("states", "operands", "queries", "mixed")
def explore(
    states: tl.tensor,
    operands: tl.tensor,
    queries: tl.tensor,
    mixed: tl.tensor,
    walk: Walk,
    batch: Batch,
    route_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    LINE: tl.constexpr,
    PLACES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Follow each pending tree's route. The grid is parts of the state, and trees."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    PARTS: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    begin()
    part, entry = tl.program_id(0), tl.program_id(1)
    first = tl.load(batch.offset + entry)
    if first == tl.load(batch.offset + entry + 1):
        return
    request, first_place = tl.load(batch.request + first).to(tl.int64), tl.load(batch.place + first)
    head, column = part // PARTS, part % PARTS * COLUMNS + tl.arange(0, COLUMNS)
    output, inside = head * VALUE_SIZE + column, column < VALUE_SIZE
    committed = states + (request * VALUES + output) * KEY_SIZE
    state = _load_state(committed, inside, KEY_SIZE)
    for number in tl.range(tl.load(walk.turns + request), num_stages=STAGES):
        turn = tl.load(walk.route + request * route_stride + number)
        place = turn // _TURN
        if (turn & _RESTART != 0) & (number > 0):
            state = _load_state(committed, inside, KEY_SIZE)
        line = operands + (request * PLACES + place) * LINE
        key, decay, change, overlap = _change(state, line, head, column, KEY_HEADS, VALUE_HEADS, KEY_SIZE, VALUE_SIZE)
        # A node of an earlier pass has no row.
        row = first.to(tl.int64) + tl.maximum(place - first_place, 0)
        query = _load_runs(queries + row * KEYS + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE, KEY_SIZE)
        result = tl.fma(change, overlap, decay * _read(query, state))
        tl.store(mixed + row * VALUES + output, result, inside & (place >= first_place))
        if turn & _ENTER != 0:
            state = _enter(state, key, decay, change)


@kernel()
def plot(
    walk: Walk, batch: Batch, route_stride: tl.tensor, past_root: tl.tensor, PLACES: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Order a tree's rows depth first, by where the walk rests after each: at the row, or for a leaf at its parent.

    A row's turns lead to it from where the row before left the walk, if that is on the way, or else from the start.
    """
    begin()
    first = tl.load(batch.offset + tl.program_id(0))
    count = tl.load(batch.offset + tl.program_id(0) + 1) - first
    if count == 0:
        return
    request, index = tl.load(batch.request + first).to(tl.int64), tl.arange(0, WIDTH)
    live, first_place = index < count, tl.load(batch.place + first)
    place, parents = first_place + index, walk.parent + request * PLACES
    level = tl.where(live, tl.maximum(tl.load(batch.branch + first + index, live, 0) - past_root, 0), -1)
    parent = tl.load(batch.parent + first + index, level > 0, -1)
    tl.store(parents + place, parent, live)
    tl.debug_barrier()
    inner = tl.max((parent[:, None] == place[None, :]).to(tl.int32), 0)
    levels, passed = tl.max(level) + 1, level + inner  # the nodes that the walk has entered where it rests

    # [i, j]: whether row i comes before row j, and whether it rests on the way to it. Higher levels overrule lower.
    before, leads = index[:, None] < index[None, :], live[:, None] & live[None, :]
    node = place
    for up in range(levels):
        way = tl.where(passed >= levels - up, node, -1)
        same = way[:, None] == way[None, :]
        before = tl.where(same, before, way[:, None] < way[None, :])
        leads &= same | (way[:, None] < 0)
        node = tl.load(parents + node, level >= levels - 1 - up, node)
    before &= live[:, None]
    order = tl.sum(before.to(tl.int32), 0)
    turns = level + 1 - tl.sum(tl.where(leads & (order[:, None] + 1 == order[None, :]), passed[:, None], 0), 0)
    last = tl.sum(tl.where(before, turns[:, None], 0), 0) + turns - 1

    node = place
    for up in range(levels):
        flags = tl.where((up > 0) | (inner > 0), _ENTER, 0) + tl.where(up == level, _RESTART, 0)
        tl.store(walk.route + request * route_stride + last - up, node * _TURN + flags, up < turns)
        node = tl.load(parents + node, up < level, node)
    tl.store(walk.first + request, first_place)
    tl.store(walk.turns + request, tl.sum(turns))
