"""What a back end provides. `ops/torch` is the readable definition of each operation.

On the Numba and Triton back ends, a row's result must have the same bits whatever else is in the batch, and
whether the row is part of a chunk, a lone root or a node of a tree. Products with quantised weights obey this too.
No operation waits for the device or lets a shape depend on a tensor's contents.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from forerun.ops.experts import ExpertOps
from forerun.ops.quantize import Matrix
from forerun.ops.records import (
    Batch,
    Draws,
    Entries,
    Guesses,
    Linear,
    Outcome,
    Picks,
    Places,
    Role,
    Rotary,
    Shape,
    Tables,
    Top,
    Tree,
    WeightFormat,
)
from forerun.ops.recurrence import RecurrentOps


class Ops(Protocol):
    device: torch.device
    dtype: torch.dtype
    has_fp8: bool  # whether it multiplies FP8 matrices as they are

    @property
    def experts(self) -> ExpertOps: ...

    @property
    def recurrence(self) -> RecurrentOps: ...

    def row_bucket(self, rows: int) -> int:
        """The size that a count of rows or entries is padded to, so that graphs are reused."""

    def context_bucket(self, context: int) -> int:
        """A `Shape.context` for this many keys; a constant, if the kernels need no bound."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Do `work` once, and return a quicker way to do it again.

        It may call these operations and PyTorch's. Tensors that it makes last until it returns, so its results
        go into tensors made beforehand.
        """

    def pack(self, weight: Matrix, bias: Tensor | None, role: Role, format: WeightFormat, fine: bool = False) -> Linear:
        """Take over an [outputs, inputs] matrix of any float dtype or quantised, on any device.

        Levels in `format` are kept, and anything else is rounded to it: with smaller groups if `fine`, as a target
        needs. Without `has_fp8`, that format is held in full precision.
        """

    def unpack(self, matrix: Linear) -> tuple[Tensor, Tensor | None]:
        """The weight and bias that a full-precision matrix was packed from."""

    def embed(self, matrix: Linear, tokens: Tensor) -> Tensor:
        """Rows of a full or int8 SCORES matrix, as fp32 [T, inputs], so that a tied head needs no copy."""

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        """x @ weight.T + bias for contiguous x [T, inputs] in the model's dtype, in the form of the matrix's role."""

    def add_norm(self, residual: Tensor, parts: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Add float `parts` [parts, T, H] in order to the fp32 `residual` [T, H], which is left as it was.

        Returns the sum, and its RMS norm times the fp32 `weight` in the model's dtype.
        """

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        """x * sigmoid(logits), both [T, N] in the model's dtype. `logits` may be a slice of columns."""

    def rope_store(self, qkv: Tensor, rotary: Rotary, kv: Tensor, batch: Batch) -> Tensor:
        """Write each row's key and value into `kv` [2, kv heads, slots, d], and return queries [T, heads, d].

        `qkv` is [T, (heads + 2 * kv heads) * d]. It may be a slice of columns, and `heads` may be 0.
        """

    def attend(
        self, query: Tensor, kv: Tensor, slots: Tensor, batch: Batch, shape: Shape, first: Tensor | None
    ) -> Tensor:
        """Attention [T, heads * d], scaled by d ** -0.5, over the keys that `Batch` describes.

        `slots` is `Tables.slots`. `first` [T] hides the logical positions below it. Slots that no row of an entry
        sees may hold NaN. Padding rows give anything.
        """

    def lay_out(
        self, tables: Tables, entries: Entries, starts: Tensor, shape: Shape, grown: tuple[Tree, Places, Picks] | None
    ) -> Batch:
        """Turn entries into rows. An entry starts at the position `starts[request]`.

        A tree's rows are its picked nodes, or only its root if nothing was `grown`.
        """

    def accept(
        self, tables: Tables, entries: Entries, emit: Tensor, batch: Batch, shape: Shape, samples: Tensor
    ) -> Outcome:
        """Walk down each tree while a child equals the sample, and commit the tokens, counts and length.

        A tree whose request is at its limit commits nothing. A chunk commits its rows, and its sample if `emit` [B].
        """

    def move(self, kv: Tensor, slots: Tensor, entries: Entries, batch: Batch, shape: Shape, outcome: Outcome) -> None:
        """Copy the KV [layers, 2, kv heads, slots, d] of each tree's accepted path to its logical positions."""

    def match(
        self, tables: Tables, request: Tensor, tree: Tree, under: Tensor, rivals: int, depth: int
    ) -> tuple[Tensor, Tensor]:
        """Continue the text that ends at each entry's node `under` [B] (or -1) from earlier places that end alike.

        The longest match wins, counted up to MAX_MATCH, and then the latest. Each rival starts with a different token.
        Returns tokens [B, rivals, depth], and the matched lengths [B, rivals]; both are zero where nothing matched.
        """

    def graft(self, tree: Tree, guesses: Guesses, voter: int, chain: bool) -> Tensor:
        """Merge guesses into the tree in order, record the votes, and bring every cost up to date.

        A group's tokens are siblings, or with `chain` each the child of the one before. Guesses without a chance,
        a parent, room or capacity are skipped. Returns each guess's node [N, K], or -1.
        """

    def rank(self, tree: Tree, places: Places, width: int, fresh: bool, stepwise: bool) -> Picks:
        """Give the next places to the cheapest `width` nodes that have none; the earlier node wins a tie.

        `fresh` forgets all places first. `stepwise` takes only the root and nodes whose parent had a place before.
        """


class Sampler(Protocol):
    """Operations on contiguous fp32 logits [S, V], which they leave as they are."""

    def adjust(self, logits: Tensor, tables: Tables, batch: Batch) -> Tensor:
        """Apply penalties, minimum length and bias, counting the guesses on each sample's own path."""

    def draw(self, logits: Tensor, tables: Tables, draws: Draws, filtered: bool) -> Tensor:
        """The allowed token [S] with the best logit / temperature + noise. It is in range even if logits are NaN.

        `filtered` is False when no sampled request has a top-k, top-p or min-p.
        """

    def top(self, logits: Tensor, k: int, noise: tuple[Tables, Draws] | None, vocabulary: Tensor | None) -> Top:
        """The best k tokens, by logit or by the score that `draw` ranks with. `vocabulary` maps columns to tokens.

        A row that holds NaN gives NaN logprobs and tokens in range.
        """
