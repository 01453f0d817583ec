"""What a drafter is given, and what it does.

A drafter grafts guesses onto trees that all drafters share. Nothing it does can change a request's tokens.
`propose`, `extend` and `observe` are recorded in graphs, so they work on tensors alone and never read one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.cache.kv import FullCache, KVShape
from forerun.cache.model import ModelCache
from forerun.config.settings import Settings
from forerun.models.decoder import Decoder
from forerun.models.drafts.source import DraftSource
from forerun.ops.contract import Ops, Sampler
from forerun.ops.records import Entries, Guesses, Outcome, Shape, Tables, Tree
from forerun.runtime.layout import Layout


@dataclass(frozen=True)
class Setup:
    """What a drafter is built from."""

    settings: Settings
    ops: Ops
    sampler: Sampler
    target: Decoder
    draft: DraftSource
    rows: int  # of the tables, padding included; no batch has more trees
    positions: int  # no row stands this far out

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.ops.device)


@dataclass(frozen=True)
class Needs:
    """What a drafter asks of the engine."""

    depth: int  # of its deepest guess
    guesses: int  # the most that it adds to one tree
    levels: int = 1  # the planner calls `propose` for the first so many of these
    repeats: bool = False  # the levels after the first are alike: all are called as level 1, and share a graph
    extends: bool = False  # call `extend` after the other drafters have had their turn
    voters: int = 1  # kinds of guess whose chances are calibrated apart
    taps: tuple[int, ...] = ()  # target states for `observe`
    kv: KVShape | None = None  # KV of its own, in the same slots as the target's
    places: int = 0  # slots that it writes, from the root's on
    rows: int = 1  # that one call runs for each tree, where that is more than the breadth
    shift: int = 0  # its KV for a position needs the target's state this far back, so a prefix hit backs off
    lags: bool = False  # its KV comes from running it, so it is behind after a prompt or a pause
    state_bytes: int = 0  # of recurrent state in all its rows; that lags too, and the prefix cache does not keep it
    learned: bool = False  # it should guess well on any text, so warn if it does not


class Seated(NamedTuple):
    row: int
    salt: str | None
    cached: int  # positions whose KV the prefix cache supplied, that written by `observe` included
    drafted: int  # those of them that a lagging drafter has too


class Backlog(NamedTuple):
    """Bounds on the committed tokens, roots included, that a lagging drafter has yet to run."""

    rows: int
    span: int  # of one request


class Round(NamedTuple):
    """One drafter's view of one step's trees."""

    ops: Ops
    tables: Tables
    entries: Entries
    tree: Tree
    roots: Tensor  # [B] 0, or -1 where no guesses are wanted
    voter: int  # its first
    kv: Tensor  # its own, or else that of the target's full layers
    target: ModelCache
    breadth: int  # how many nodes of each tree a level can afford to run
    depth: int
    context: int
    backlog: Backlog

    def graft(self, under: Tensor, token: Tensor, chance: Tensor, chain: bool = False, voter: int = 0) -> Tensor:
        """Hang `token` [B, G, K] below the nodes `under` [B, G], as siblings or as chains. Returns their nodes.

        `chance` is the probability that a guess is right if its parent is. It need only be roughly true.
        """
        trees, groups, size = token.shape
        offset = torch.arange(0, trees * groups + 1, groups, dtype=torch.int32, device=token.device)
        under, token, chance = under.contiguous(), token.contiguous(), chance.contiguous()
        guesses = Guesses(offset, under.view(-1), token.view(-1, size), chance.view(-1, size), groups)
        return self.ops.graft(self.tree, guesses, self.voter + voter, chain).view(token.shape)

    def lay_out_blocks(self, rows: int) -> Layout:
        """So many rows for every entry, padding included, from its root's position on. Their tokens are stale."""
        blocks = len(self.roots)
        entries = Entries(self.entries.request, torch.full_like(self.roots, rows))
        shape = Shape(0, 1, 1, blocks, rows, blocks * rows, blocks, self.context)
        return Layout(self.ops.lay_out(self.tables, entries, self.tables.length, shape, None), shape, self.tables.slots)


class Verified(NamedTuple):
    """What the target computed and committed in a step. The tables are already up to date."""

    ops: Ops
    tables: Tables
    entries: Entries
    layout: Layout
    outcome: Outcome
    logits: Tensor  # [S, V]
    features: dict[int, Tensor]  # [T, H] by tap
    kv: Tensor  # as in `Round`
    drafted: bool  # if not, the step should cost no more than plain decoding

    def commit_kv(self) -> None:
        """For a drafter that has written KV for every verified row: keep the accepted path's."""
        FullCache(self.ops, self.kv).commit(self.entries, self.layout, self.outcome)


class Drafter:
    """Subclass this, set `needs`, and name the class under the entry point group `forerun.drafters`."""

    needs: Needs

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def admit(self, seated: Seated) -> None:
        """A request takes a table row."""

    def catch_up(self, tables: Tables, kv: Tensor, chunks: list[tuple[int, int]], context: int) -> None:
        """Run a lagging drafter over each (table row, count) of committed tokens."""

    def propose(self, round: Round, level: int) -> None:
        raise NotImplementedError

    def extend(self, round: Round) -> None:
        """Build on the guesses of the others."""

    def observe(self, verified: Verified) -> None:
        """Called in every step, prefill included."""

    def forget(self) -> None:
        """Drop all that was learned from past requests' text."""
