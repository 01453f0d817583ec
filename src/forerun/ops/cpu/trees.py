"""Finding guesses in the text, merging them into trees, and ranking the nodes. A task is one entry."""

import math

from numba import float32, int32

from forerun.ops.cpu.compiler import Array, compiled, inlined
from forerun.ops.cpu.runner import fetch_add
from forerun.ops.cpu.vector import at, stack
from forerun.ops.records import (
    MAX_MATCH,
    NO_COST,
    VOTE_BITS,
    VOTE_FLOOR,
    VOTE_HIGHEST,
    VOTE_LOWEST,
    VOTE_PASSED,
    VOTE_STEP,
    Guesses,
    Picks,
    Places,
    Tables,
    Tree,
)


@compiled
def match(entry: int, tables: Tables, requests: Array, tree: Tree, under: Array, tokens: Array, lengths: Array) -> None:
    text, root = at(tables.tokens, (requests[entry], 0)), tables.length[requests[entry]]
    # The text to match, backwards: first up the tree's path, then on from the root.
    wanted = stack(int32, MAX_MATCH)
    node, position = max(under[entry], 0), root
    for back in range(MAX_MATCH):
        if node > 0:
            wanted[back], node = tree.token[entry, node], tree.parent[entry, node]
        else:
            wanted[back], position = text[max(position, 0)], position - 1

    for rival in range(tokens.shape[1]):
        longest = best = 0
        for end in range(root - 1 if under[entry] >= 0 else -1, -1, -1):
            length = 0
            while length < min(MAX_MATCH, end + 1) and text[end - length] == wanted[length]:
                length += 1
            if length > longest:
                taken = False
                for earlier in range(rival):
                    taken |= tokens[entry, earlier, 0] == text[end + 1]
                if not taken:
                    longest, best = length, end
                    if longest == MAX_MATCH:
                        break
        lengths[entry, rival] = longest
        for step in range(tokens.shape[2]):
            # A match near the end runs out of text, so it repeats what lies between.
            tokens[entry, rival, step] = text[best + 1 + step % (root - best)] if longest else 0


@inlined
def _vote(votes: Array, entry: int, node: int, shift: int, level: int) -> None:
    votes[entry, node] += max(level - (votes[entry, node] >> shift & VOTE_HIGHEST), 0) << shift


@inlined
def _level(chance: float) -> int:
    chance = min(max(chance, 1e-6), 1 - 1e-6)
    steps = (float32(math.log(chance / (1 - chance))) - float32(VOTE_FLOOR)) / float32(VOTE_STEP)
    return min(max(math.floor(steps) + VOTE_LOWEST, VOTE_LOWEST), VOTE_HIGHEST)


@compiled
def graft(entry: int, tree: Tree, guesses: Guesses, voter: int, chain: bool, grafted: Array) -> None:
    capacity, shift = tree.token.shape[1], voter * VOTE_BITS
    begin, end = int(guesses.offset[entry]), int(guesses.offset[entry + 1])
    # The last entry also clears the padding groups.
    for group in range(begin, len(grafted) if entry == len(tree.size) - 1 else min(end, len(grafted))):
        for k in range(grafted.shape[1]):
            grafted[group, k] = -1

    for group in range(begin, min(end, begin + guesses.most)):
        parent = int(guesses.under[group])
        for k in range(grafted.shape[1] if parent >= 0 else 0):
            token, chance = guesses.token[group, k], guesses.chance[group, k]
            if math.isnan(chance):
                fetch_add(at(tree.dropped, 0), 1)
            if parent < 0:
                continue
            size, child = int(tree.size[entry]), -1
            for node in range(parent + 1, size):
                if tree.parent[entry, node] == parent:
                    child = node if tree.token[entry, node] == token else child
                    if not chain:
                        _vote(tree.votes, entry, node, shift, VOTE_PASSED)
            if not (chance > 0 and tree.depth[entry, parent] < tree.room[entry]):
                child = -1
            elif child < 0 and size < capacity:
                child, tree.size[entry] = size, size + 1
                tree.token[entry, child], tree.parent[entry, child] = token, parent
                tree.depth[entry, child], tree.votes[entry, child] = tree.depth[entry, parent] + 1, 0
            if child >= 0:
                _vote(tree.votes, entry, child, shift, _level(chance))
            grafted[group, k] = child
            parent = child if chain else parent

    for node in range(capacity):
        tree.cost[entry, node] = 0
    for node in range(1, tree.size[entry]):
        tree.cost[entry, node] = tree.cost[entry, tree.parent[entry, node]] + tree.price[tree.votes[entry, node]]


@compiled
def rank(entry: int, tree: Tree, places: Places, fresh: bool, stepwise: bool, picks: Picks) -> None:
    width = picks.node.shape[1]
    if fresh:
        places.used[entry] = 0
        for node in range(places.place.shape[1]):
            places.place[entry, node] = -1
    for index in range(width):
        picks.node[entry, index], picks.cost[entry, index] = -1, NO_COST

    count = 0
    for node in range(tree.size[entry]):
        cost = tree.cost[entry, node]
        waits = stepwise and node > 0 and places.place[entry, tree.parent[entry, node]] < 0
        if waits or places.place[entry, node] >= 0 or cost >= picks.cost[entry, width - 1]:
            continue
        count = min(count + 1, width)
        index = count - 1
        while index > 0 and picks.cost[entry, index - 1] > cost:
            picks.node[entry, index], picks.cost[entry, index] = (
                picks.node[entry, index - 1],
                picks.cost[entry, index - 1],
            )
            index -= 1
        picks.node[entry, index], picks.cost[entry, index] = node, cost

    for index in range(count):
        places.place[entry, picks.node[entry, index]] = places.used[entry] + index
    places.used[entry] += count
    picks.count[entry] = count
