"""Finding guesses in a request's own text. Each block of the text names its best rivals, and the best of those win.

A match is one integer, length * positions + its last position, so the greatest is the longest and then the latest.
"""

import triton
import triton.language as tl
from torch import Tensor

from forerun.ops.cuda.launch import begin, cdiv, kernel, power_of_two
from forerun.ops.records import MAX_DEPTH, MAX_MATCH, Tables, Tree

_BLOCK = tl.constexpr(1024)
_MATCH = tl.constexpr(MAX_MATCH)
_DEPTH = tl.constexpr(MAX_DEPTH)
_LANES = 16  # programs that share one entry's blocks


def match(tables: Tables, request: Tensor, tree: Tree, under: Tensor, rivals: int, depth: int) -> tuple[Tensor, Tensor]:
    entries, positions = request.shape[0], tables.tokens.stride(0)
    blocks = cdiv(positions, _BLOCK.value)
    found = request.new_empty(entries, blocks, rivals)
    tokens, lengths = request.new_empty(entries, rivals, depth), request.new_empty(entries, rivals)
    common = (tables.tokens, tables.length, request, found, positions, rivals)
    _scan((entries, min(blocks, _LANES)), *common, tree, under, tree.token.shape[1], warps=8)
    _choose((entries,), *common, tokens, lengths, depth, FOUND=power_of_two(blocks * max(rivals, 8)))
    return tokens, lengths


@triton.jit
def _take_best(matches: tl.tensor, following: tl.tensor, text: tl.tensor, positions: tl.tensor) -> tl.tuple:
    """The best match, and those that continue with another token than it does."""
    best = tl.max(matches)
    return best, tl.where(following == tl.load(text + best % positions + 1, best > 0, -1), 0, matches)


@kernel()
def _scan(
    texts: tl.tensor,
    roots: tl.tensor,
    requests: tl.tensor,
    found: tl.tensor,
    positions: tl.tensor,
    rivals: tl.tensor,
    tree: Tree,
    unders: tl.tensor,
    capacity: tl.tensor,
) -> None:
    begin()
    entry = tl.program_id(0)
    request, under = tl.load(requests + entry), tl.load(unders + entry)
    text, root = texts + request.to(tl.int64) * positions, tl.load(roots + request)
    for block in range(tl.program_id(1), tl.cdiv(root, _BLOCK), tl.num_programs(1)):
        end = block * _BLOCK + tl.arange(0, _BLOCK)
        alike, length = (end < root) & (under >= 0), tl.zeros_like(end)
        following = tl.load(text + end + 1, end < root, -1)
        # Compare backwards: first up the tree's path, then on through the text before the root.
        node, position = under, root
        for back in tl.static_range(_MATCH):
            guessed = tl.load(tree.token + entry * capacity + node, node > 0, 0)
            wanted = tl.where(node > 0, guessed, tl.load(text + tl.maximum(position, 0)))
            alike &= tl.load(text + end - back, (end >= back) & (end < root), -1) == wanted
            length += alike.to(tl.int32)
            position -= (node == 0).to(tl.int32)
            node = tl.load(tree.parent + entry * capacity + node, node > 0, 0)
        matches = tl.where(length > 0, length * positions + end, 0)
        for rival in range(rivals):
            best, matches = _take_best(matches, following, text, positions)
            tl.store(found + (entry * tl.cdiv(positions, _BLOCK) + block) * rivals + rival, best)


@kernel()
def _choose(
    texts: tl.tensor,
    roots: tl.tensor,
    requests: tl.tensor,
    found: tl.tensor,
    positions: tl.tensor,
    rivals: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    depth: tl.tensor,
    FOUND: tl.constexpr,
) -> None:
    begin()
    entry = tl.program_id(0)
    request = tl.load(requests + entry)
    text, root = texts + request.to(tl.int64) * positions, tl.load(roots + request)
    item, step = tl.arange(0, FOUND), tl.arange(0, _DEPTH)
    own = found + entry * tl.cdiv(positions, _BLOCK) * rivals
    matches = tl.load(own + item, item < tl.cdiv(root, _BLOCK) * rivals, 0)
    following = tl.load(text + matches % positions + 1, matches > 0, -1)
    for rival in range(entry * rivals, (entry + 1) * rivals):
        best, matches = _take_best(matches, following, text, positions)
        end = best % positions
        # A match near the end runs out of text, so it repeats what lies between.
        guesses = tl.load(text + end + 1 + step % tl.maximum(root - end, 1), (best > 0) & (step < depth), 0)
        tl.store(tokens + rival * depth + step, guesses, step < depth)
        tl.store(lengths + rival, best // positions)
