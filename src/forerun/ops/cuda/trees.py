"""Merging guesses into trees, and ranking the nodes. A program serves one entry."""

import triton
import triton.language as tl
from torch import Tensor

from forerun.ops import records
from forerun.ops.cuda.launch import begin, cdiv, kernel
from forerun.ops.records import Guesses, Picks, Places, Tree

_PASSED = tl.constexpr(records.VOTE_PASSED)
_LOWEST = tl.constexpr(records.VOTE_LOWEST)
_HIGHEST = tl.constexpr(records.VOTE_HIGHEST)
_FLOOR = tl.constexpr(records.VOTE_FLOOR)
_STEP = tl.constexpr(records.VOTE_STEP)
_NO_COST = tl.constexpr(records.NO_COST)
_DOUBLINGS = tl.constexpr(records.MAX_DEPTH.bit_length())
_BLOCK = tl.constexpr(32)
_NOWHERE = tl.constexpr(1 << 20)
# What a node's index leaves of a positive int32: room for two million tokens.
_TOKEN_BITS = tl.constexpr(31 - (records.MAX_CAPACITY - 1).bit_length())


def graft(tree: Tree, guesses: Guesses, voter: int, chain: bool) -> Tensor:
    entries, capacity = tree.token.shape
    groups, group_size = guesses.token.shape
    grafted = tree.size.new_empty(groups, group_size)
    _graft(
        (entries + 1,),
        tree,
        *(field.contiguous() for field in (guesses.offset, guesses.under, guesses.token, guesses.chance)),
        grafted,
        groups,
        group_size,
        voter * records.VOTE_BITS,
        CAPACITY=capacity,
        CHAIN=chain,
        AT_ONCE=records.MAX_DEPTH if chain else 128,
        warps=cdiv(capacity, 256) if chain else 4 if capacity <= 256 else 8,
    )
    return grafted


@triton.jit
def _vote_level(chance: tl.tensor) -> tl.tensor:
    chance = tl.minimum(tl.maximum(chance, 1e-6), 1 - 1e-6)
    steps = tl.floor(tl.div_rn(tl.log(tl.div_rn(chance, 1 - chance)) - _FLOOR, _STEP))
    return tl.minimum(tl.maximum(steps.to(tl.int32) + _LOWEST, _LOWEST), _HIGHEST)


@triton.jit
def _edge(parent: tl.tensor, token: tl.tensor) -> tl.tensor:
    return parent << _TOKEN_BITS | token


@triton.jit
def _find(keys: tl.tensor, count: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Where each of `wanted` first occurs among the first `count` keys, or _NOWHERE."""
    found = tl.full((_BLOCK, wanted.shape[0]), _NOWHERE, tl.int32)
    for done in range(0, count, _BLOCK):
        index = done + tl.arange(0, _BLOCK)
        some = tl.gather(keys, index % keys.shape[0], 0)
        found = tl.where(some[:, None] == wanted[None, :], tl.minimum(found, index[:, None]), found)
    first = tl.min(found, 0)
    return tl.where(first < count, first, _NOWHERE)


@triton.jit
def _place_siblings(edges: tl.tensor, size: tl.tensor, wanted: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The node for each of `count` wanted edges, where -1 wants none. New nodes are numbered from `size`."""
    twin = _find(edges, size, wanted)
    mention = _find(wanted, count, wanted)  # an edge named twice gets the node of its first mention
    adds = (wanted >= 0) & (twin == _NOWHERE) & (mention == tl.arange(0, wanted.shape[0]))
    fresh = size - 1 + tl.gather(tl.cumsum(adds.to(tl.int32)), mention % wanted.shape[0], 0)
    return tl.where(wanted < 0, _NOWHERE, tl.where(twin == _NOWHERE, fresh, twin))


@triton.jit
def _place_chain(edges: tl.tensor, size: tl.tensor, under: tl.tensor, token: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """The node for each token of a chain. It follows the tree while it can, and the rest is new."""
    node, step = tl.arange(0, edges.shape[0]), tl.arange(0, token.shape[0])
    length = tl.min(tl.where(valid, token.shape[0], step))
    child, known, at = size + step, 0, under
    while (at != _NOWHERE) & (known < length):
        at = tl.min(tl.where(edges == _edge(at, tl.max(tl.where(step == known, token, 0))), node, _NOWHERE))
        if at != _NOWHERE:
            child = tl.where(step == known, at, tl.where(step > known, child - 1, child))
            known += 1
    return tl.where(step < length, child, _NOWHERE)


@kernel()
def _graft(
    tree: Tree,
    offsets: tl.tensor,
    unders: tl.tensor,
    guessed: tl.tensor,
    chances: tl.tensor,
    grafted: tl.tensor,
    groups: tl.tensor,
    group_size: tl.tensor,
    shift: tl.tensor,
    CAPACITY: tl.constexpr,
    CHAIN: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    begin()
    entry = tl.program_id(0)
    first_group = tl.load(offsets + entry)
    node = tl.arange(0, CAPACITY)
    if entry == tl.num_programs(0) - 1:  # the groups of no entry
        for spare in range(first_group * group_size, groups * group_size, CAPACITY):
            tl.store(grafted + spare + node, -1, spare + node < groups * group_size)
        return

    own = entry * CAPACITY
    size, room = tl.load(tree.size + entry), tl.load(tree.room + entry)
    done, end = first_group * group_size, tl.load(offsets + entry + 1) * group_size
    tl.store(tree.votes + own + node, 0, node >= size)
    asked = tree.cost + own  # until the costs are summed, it marks the nodes whose children were put to the vote
    tl.store(asked + node, 0)
    step = tl.arange(0, AT_ONCE)
    dropped = tl.zeros_like(step)
    # Each turn takes one chain, or as many siblings as hang under nodes that exist already.
    while done < end:
        tl.debug_barrier()
        guess = done + step
        count = tl.minimum(group_size - done % group_size if CHAIN else end - done, AT_ONCE)
        under = tl.load(unders + guess // group_size, step < count, -1)
        token, chance = tl.load(guessed + guess, step < count, 0), tl.load(chances + guess, step < count, 0.0)
        parents = tl.load(tree.parent + own + node, node < size, -1)
        edges = _edge(parents, tl.load(tree.token + own + node, node < size, 0))
        depth = tl.load(tree.depth + own + under, under >= 0, 0) + 1
        if CHAIN:
            depth += done % group_size + step
            valid = (under >= 0) & (chance > 0) & (depth <= room)
            child = _place_chain(edges, size, tl.max(under), token, valid)
            parent = tl.where(step == 0, under, tl.gather(child, tl.maximum(step - 1, 0), 0))
        else:
            count = tl.min(tl.where((under >= size) & (step > 0), step, count))
            valid = (under >= 0) & (chance > 0) & (depth <= room) & (step < count)
            child = _place_siblings(edges, size, tl.where(valid, _edge(under, token), -1), count)
            parent = under
            tl.store(asked + under, 1, (under >= 0) & (step < count))
        dropped += ((chance != chance) & (under >= 0) & (step < count)).to(tl.int32)

        placed = child < CAPACITY
        added = placed & (child >= size)
        tl.store(grafted + guess, tl.where(placed, child, -1), step < count)
        tl.store(tree.token + own + child, token, added)
        tl.store(tree.parent + own + child, parent, added)
        tl.store(tree.depth + own + child, depth, added)
        others = tl.load(tree.votes + own + child, placed, 0) & ~(_HIGHEST << shift)
        level = _vote_level(tl.where(placed, chance, 0.0))
        tl.atomic_max(tree.votes + own + child, others | level << shift, placed, sem="relaxed")
        size = tl.maximum(size, tl.max(tl.where(placed, child + 1, 0)))
        done += count

    tl.debug_barrier()
    below_root = (node > 0) & (node < size)
    votes = tl.load(tree.votes + own + node, volatile=True)
    above = tl.load(tree.parent + own + node, below_root, 0)
    passed = tl.load(asked + above, below_root, 0) > 0
    tl.debug_barrier()
    votes |= tl.where(passed & (votes >> shift & _HIGHEST == 0), _PASSED << shift, 0)
    # Sum prices along each path by doubling the jump toward the root.
    cost = tl.load(tree.price + votes, below_root, 0)
    for _ in tl.static_range(_DOUBLINGS):
        cost, above = cost + tl.gather(cost, above, 0), tl.gather(above, above, 0)
    tl.store(tree.size + entry, size)
    tl.store(tree.votes + own + node, votes)
    tl.store(tree.cost + own + node, cost)
    tl.atomic_add(tree.dropped + tl.zeros_like(step), dropped, dropped > 0, sem="relaxed")


def rank(tree: Tree, places: Places, width: int, fresh: bool, stepwise: bool) -> Picks:
    entries, capacity = tree.token.shape
    new = tree.size.new_empty
    picks = Picks(new(entries, width), new(entries, width), new(entries))
    warps = min(cdiv(capacity, 32), 8)
    _rank((entries,), tree, places, picks, width, int(fresh), int(stepwise), CAPACITY=capacity, warps=warps)
    return picks


@kernel()
def _rank(
    tree: Tree,
    places: Places,
    picks: Picks,
    width: tl.tensor,
    fresh: tl.tensor,
    stepwise: tl.tensor,
    CAPACITY: tl.constexpr,
) -> None:
    begin()
    entry, node = tl.program_id(0), tl.arange(0, CAPACITY)
    own = entry * CAPACITY + node
    size, used = tl.load(tree.size + entry), tl.load(places.used + entry, fresh == 0, 0)
    place = tl.where(fresh == 0, tl.load(places.place + own), -1)
    cost, parent = tl.load(tree.cost + own), tl.load(tree.parent + own)
    parent_ran = tl.gather(place, tl.where((node > 0) & (node < size), parent, 0), 0) >= 0
    eligible = (node < size) & (place < 0) & ((stepwise == 0) | (node == 0) | parent_ran) & (cost < _NO_COST)

    # A node's rank is the number of smaller keys.
    key = tl.where(eligible, cost, _NO_COST) * CAPACITY + node
    order = tl.zeros_like(node)
    for done in range(0, size, _BLOCK):
        other = done + tl.arange(0, _BLOCK)
        others = tl.gather(key, other % CAPACITY, 0)
        order += tl.sum(((others[:, None] < key[None, :]) & (other[:, None] < size)).to(tl.int32), 0)
    picked = eligible & (order < width)
    count = tl.sum(picked.to(tl.int32))

    tl.debug_barrier()  # every thread has read `used`
    tl.store(places.place + own, tl.where(picked, used + order, place))
    tl.store(places.used + entry, used + count)
    tl.store(picks.count + entry, count)
    tl.store(picks.node + entry * width + order, node, picked)
    tl.store(picks.cost + entry * width + order, cost, picked)
    tl.store(picks.node + entry * width + node, -1, (node >= count) & (node < width))
    tl.store(picks.cost + entry * width + node, _NO_COST, (node >= count) & (node < width))
