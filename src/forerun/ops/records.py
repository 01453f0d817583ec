"""The records that operations read and write. Integer tensors are int32 and contiguous unless noted.

Letters in shapes: R table rows, P positions, V vocabulary, B entries (requests in a batch), T rows of a batch,
S sampled rows, C tree capacity, W picked nodes, D tree depth.
"""

from enum import Enum, auto
from typing import Literal, NamedTuple

import torch
from torch import Tensor

# Padding belongs to this table row and writes its KV to this slot. No request is given either.
PADDING = 0

MAX_DEPTH = 32
MAX_WIDTH = 128
MAX_CAPACITY = 1024
MAX_MATCH = 16
MAX_TOP = 32

# A vote is a 4-bit level: 0 the voter was not asked, 1 it was asked and named other tokens, and from 2 up
# the probability that it gave, in steps of VOTE_STEP from the log-odds VOTE_FLOOR.
VOTE_BITS = 4
VOTE_PASSED = 1
VOTE_LOWEST = 2
VOTE_HIGHEST = 15
VOTE_FLOOR = -4.2
VOTE_STEP = 0.62

# A node's cost is -log2(its chance of being accepted) in these units, so that costs add exactly.
COST_PER_BIT = 64
NO_COST = 1 << 20

# GELU's tanh form is x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x ** 3).
GELU_LINEAR = 1.5957691216057308
GELU_CUBIC = 0.044715 * GELU_LINEAR

WeightFormat = Literal["full", "fp8", "int8", "int4"]

FP8 = torch.float8_e4m3fn
FP8_LARGEST = 448.0


class Role(Enum):
    """What a product's output is for, which decides its type and shape."""

    PLAIN = auto()  # [T, N] in the model's dtype
    GATED = auto()  # the weight is [gate; up], and the output silu(gate) * up, in the model's dtype
    PARTIAL = auto()  # [parts, T, N] fp32, for add_norm to sum in order: a part per split of k, or per rank
    SCORES = auto()  # [T, N] fp32


class Linear(NamedTuple):
    """A matrix in the layout of the back end that packed it."""

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None
    inputs: int
    outputs: int  # N, after any gate
    format: WeightFormat
    role: Role
    gelu: bool = False  # a gated product uses GELU's tanh form in place of silu
    group: int = 0  # inputs that share a scale; 0 if all of an output's do
    passes: int = 1  # where rows are rounded to 8 bits, a second pass multiplies what the first lost


class Rotary(NamedTuple):
    """What happens to queries and keys between their projection and attention."""

    table: Tensor  # [P, d] fp32: the cosines, then the sines, of half-split RoPE
    query_norm: Tensor | None  # [d] fp32: an RMS norm per head, before RoPE
    key_norm: Tensor | None
    eps: float


class Tables(NamedTuple):
    """Each running request's state, in the row that it owns."""

    tokens: Tensor  # [R, P]
    slots: Tensor  # [R, P] the page table, spelled out: the KV slot of each position
    length: Tensor  # [R] positions with committed KV. While decoding, tokens[length] is the next tree's root
    limit: Tensor  # [R] the most tokens, prompt included, that the request may reach
    seed: Tensor  # [R] int64
    temperature: Tensor  # [R] fp32; 0 is greedy
    top_k: Tensor  # [R] 0 is off
    top_p: Tensor  # [R] fp32; 1 is off
    min_p: Tensor  # [R] fp32; 0 is off
    adjusted: Tensor  # [R] 1 if the fields below apply; otherwise they hold anything
    min_length: Tensor  # [R] ends are banned at positions below this
    frequency_penalty: Tensor  # [R] fp32
    presence_penalty: Tensor  # [R] fp32
    repetition_penalty: Tensor  # [R] fp32
    counts: Tensor  # [R, V] how often each token is in the output so far
    ends: Tensor  # [R, V] uint8, 1 for tokens that end the request
    bias: Tensor  # [R, V] fp32


class Shape(NamedTuple):
    """The static bounds of a batch. Its entries are `trees` trees and then `chunks` runs of known tokens."""

    trees: int
    width: int  # most rows of one tree
    depth: int  # D, at least 1: no node is deeper
    chunks: int
    span: int  # most rows of one chunk
    rows: int  # T
    samples: int  # S: every row of a tree, and the last of each chunk
    context: int  # no row sees this many keys


class Entries(NamedTuple):
    """Who is in a batch. Padding entries have the request PADDING and no rows."""

    request: Tensor  # [B] table row
    count: Tensor  # type: ignore[assignment]  # [B] a chunk's rows; 1 for a tree


class Draws(NamedTuple):
    """What keys the noise of each row of logits."""

    request: Tensor  # [S]
    position: Tensor  # [S] of the token being chosen


class Batch(NamedTuple):
    """Ragged rows, packed entry by entry. Padding rows come last, and are zero in every field but `parent`.

    A row sees its request's first `prefix` positions, then the first `branch` slots of its trail. Those stand at
    the logical positions prefix, prefix + 1, ... The rows of a tree share one prefix, and a chunk's have no branch.
    """

    offset: Tensor  # [B + 1] each entry's first row
    start: Tensor  # [B] position of the tree's root or the chunk's first row
    request: Tensor  # [T]
    token: Tensor  # [T]
    position: Tensor  # [T]
    slot: Tensor  # [T] where the row's KV goes
    prefix: Tensor  # [T]
    branch: Tensor  # [T]
    trail: Tensor  # [T, D] slots of the ancestors below the root, from the top, then the row's own; then zeros
    node: Tensor  # [T] index in the tree
    place: Tensor  # [T] how many positions after the entry's start the row's slot is
    parent: Tensor  # [T] the parent's place; -1 for roots, chunks and padding
    sample_offset: Tensor  # [B + 1] each entry's first sample
    sampled: Tensor  # [S] the row of each sample
    draws: Draws  # padding samples are zero here and in `sampled`


class Tree(NamedTuple):
    """Each entry's candidate nodes. Node 0 is the root, parents precede children, and siblings' tokens differ.

    Here B counts only the trees, a padding entry has no nodes, and C is a power of two.
    """

    size: Tensor  # [B] nodes in use; the rest hold stale values
    room: Tensor  # [B] the greatest depth allowed
    token: Tensor  # [B, C]
    parent: Tensor  # [B, C] -1 for the root
    depth: Tensor  # [B, C]
    votes: Tensor  # [B, C] voter v's level is at bit v * VOTE_BITS
    cost: Tensor  # [B, C] the sum of price[votes] along the path; 0 for the root
    price: Tensor  # [2 ** (voters * VOTE_BITS)] at least 1, and below NO_COST / MAX_DEPTH
    dropped: Tensor  # [1] guesses whose chance was NaN, ever


class Guesses(NamedTuple):
    """Groups of K tokens, each to hang under a node. N counts the groups of all entries."""

    offset: Tensor  # [B + 1] each entry's first group
    under: Tensor  # [N] a node, or -1 to skip the group
    token: Tensor  # [N, K]
    chance: Tensor  # [N, K] fp32, given the parent; 0 for no guess
    most: int  # groups of one entry


class Places(NamedTuple):
    """Which nodes a model has run. A node's KV is in the slot of the position root + place."""

    place: Tensor  # [B, C] -1 if not run
    used: Tensor  # [B]


class Picks(NamedTuple):
    """The nodes that each entry runs next, cheapest first."""

    node: Tensor  # [B, W] -1 past those found; W is at most C
    cost: Tensor  # [B, W] NO_COST past those found
    count: Tensor  # type: ignore[assignment]  # [B] how many to run


class Outcome(NamedTuple):
    """What a step committed, per entry. Columns past `produced` are zero."""

    advance: Tensor  # [B] growth of `length`
    produced: Tensor  # [B] new tokens
    token: Tensor  # [B, D + 1]
    path: Tensor  # [B, D + 1] which of the entry's samples each token is; for a tree, that is the node's place


class Top(NamedTuple):
    """The best tokens of each row, by falling score and then rising column."""

    token: Tensor  # [S, K]
    logprob: Tensor  # [S, K] fp32: score - log_total
    log_total: Tensor  # [S] fp32: log(sum(exp(score)))
