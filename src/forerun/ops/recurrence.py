"""The gated delta layer between its two products: a causal convolution, the delta rule, and a gated RMS norm.

Each value head has a state S [key size, value size], on which a token takes one step:

    change = beta * (value - decay * key @ S)
    output = decay * query @ S + (query @ key) * change
    S = decay * S + outer(key, change)

The output equals query @ S after the step, but reads only the state before it, so a leaf of a tree writes no state.

Letters in shapes are those of `records.py`, and L layers, N snapshots, A places.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

from forerun.ops.records import Batch, Entries, Outcome, Shape

MAX_KEY_SIZE = 256
RATES = 4  # a value head's numbers for one step: decay, beta, query @ key, and one to spare
UNIT_EPS = 1e-6  # under the root that scales queries and keys to unit length

# The flags of a turn, which is one step of a walk through a tree.
RESTART = 1  # it starts from the committed state, and not from where the walk is
ENTER = 2  # the walk goes on from the node's state, and not from its parent's
TURN = 4


class Heads(NamedTuple):
    """A layer's sizes. Each key head serves an equal run of value heads."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def all_keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def all_values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        """What is convolved: queries, keys and values."""
        return 2 * self.all_keys + self.all_values

    @property
    def operands(self) -> int:
        """What a step takes: keys, values, and each value head's rates, padded for alignment."""
        return -(-(self.all_keys + self.all_values + RATES * self.value_heads) // 32) * 32


class DeltaWeights(NamedTuple):
    """All in fp32."""

    filter: Tensor  # [taps, channels]; the last tap is for the token itself
    log_rate: Tensor  # [value heads]: decay = exp(-exp(log_rate) * softplus(time + time_bias))
    time_bias: Tensor  # [value heads]
    norm: Tensor  # [value size]
    eps: float


class Walk(NamedTuple):
    """Each request's pending tree, and the way through the nodes of the current pass."""

    parent: Tensor  # [R, A] each place's parent, or -1 if the node follows the committed state
    first: Tensor  # [R] the place of the pass's first row; its other rows have the places that follow
    turns: Tensor  # [R] the length of the route
    route: Tensor  # [R, turns at most] a node's place * TURN, plus the flags above


class Memory(NamedTuple):
    """What recurrent layers keep. Snapshots are the rows of `state` and `window` that follow the table's."""

    state: Tensor  # [L, R + N, value heads, key size * value size] fp32, in the back end's own order
    window: Tensor  # [L, R + N, taps - 1, channels] the convolution's last inputs, oldest first
    inputs: Tensor  # [L, R, A, channels] the convolution's input at each pending node
    operands: Tensor  # [L, R, A, operands] fp32: each pending node's step
    mark: Tensor  # [R, 2] a position, and the row that gets a copy when the committed state grows to cover just that
    walk: Walk


class RecurrentOps(Protocol):
    """On the Numba and Triton back ends, a row has the bits that one scan over its tokens gives, however it is run."""

    def plot(self, walk: Walk, batch: Batch, shape: Shape, past_root: bool) -> None:
        """Prepare for a pass whose trees are pending, once for all layers.

        The ancestors of a node are in this batch, or were in the tree's earlier passes. `past_root` says that the
        committed state covers the root, which is then in no pass.
        """

    def mix(
        self,
        projected: Tensor,
        logits: Tensor,
        weights: DeltaWeights,
        heads: Heads,
        memory: Memory,
        batch: Batch,
        shape: Shape,
        pending: bool,
    ) -> Tensor:
        """The layer's output [T, all values] in the model's dtype, which is zero for padding rows.

        A row of `projected` starts with the channels and a gate for each value. `logits` [parts, T, 2 * value heads]
        add up to those of beta and then to the times, and may be a slice of columns. `memory` has one layer.
        Chunks advance the committed state. So do trees, which must then be lone roots, unless they are `pending`.
        """

    def commit(
        self, heads: Heads, memory: Memory, entries: Entries, batch: Batch, shape: Shape, outcome: Outcome
    ) -> None:
        """Advance every layer's committed state along each pending tree's accepted path."""
