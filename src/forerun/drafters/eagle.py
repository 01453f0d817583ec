"""EAGLE and EAGLE3: a small network that continues the target's own states, level by level."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forerun.drafters.contract import Drafter, Round, Seated, Setup, Verified
from forerun.drafters.levels import Frontier
from forerun.models.drafts.chained import ChainedNetwork
from forerun.models.drafts.eagle import EagleNetwork
from forerun.models.drafts.eagle3 import Eagle3Network
from forerun.models.drafts.source import Head


class ChainedDrafter(Drafter):
    """Keeps the KV of committed positions for networks that each read the state before a token.

    That KV is always made from the target's states, never from guessed ones. Every verified row gets it, and the
    accepted path's then moves into place just as the target's does. Network j + 1 reads what network j read one
    position earlier, or with `chained` what that gave out.
    """

    def __init__(self, setup: Setup, networks: Sequence[ChainedNetwork], head: Head, chained: bool = False) -> None:
        super().__init__(setup)
        self.networks, self.head, self._chained = networks, head, chained
        self._cached = setup.zeros(setup.rows)
        self._frontier = Frontier(setup)
        shape = networks[0].sizes.kv_shape
        self.needs = self._frontier.needs(
            taps=networks[0].taps, kv=shape._replace(layers=shape.layers * len(networks)), shift=len(networks)
        )
        # For each table row: the state that each network's root reads, last network first, and then the state of
        # each place. So the first network finds its parent's state by the parent's place, which for a root is -1.
        self._columns = len(networks) + self.needs.places
        self._states = setup.zeros(setup.rows, self._columns, networks[0].sizes.hidden, dtype=torch.float32)
        self._first_place = setup.zeros(1, dtype=torch.int64) + len(networks)

    def before_root(self, network: int) -> Tensor:
        """[R, H]"""
        return self._states[:, len(self.networks) - 1 - network]

    def admit(self, seated: Seated) -> None:
        self._cached[seated.row].fill_(seated.cached)

    def observe(self, verified: Verified) -> None:
        layout, batch = verified.layout, verified.layout.batch
        # The rows that a prefix hit runs again only recover states. The first of them has none to read.
        if layout.shape.chunks:
            slot = batch.slot * (batch.position >= self._cached[batch.request])
            layout = layout._replace(batch=batch._replace(slot=slot))
        (before, last_row), request = _neighbours(verified), verified.entries.request.long()
        state = self.networks[0].read_target([verified.features[tap] for tap in self.needs.taps])
        for index, (network, kv) in enumerate(zip(self.networks, verified.kv.chunk(len(self.networks)), strict=True)):
            saved = self.before_root(index)
            read = torch.where(
                batch.place[:, None] > 0, state.index_select(0, before), saved.index_select(0, batch.request)
            )
            saved.index_copy_(0, request, state.index_select(0, last_row))
            if self._chained and network is not self.networks[-1]:
                state = network.forward(read, kv, layout, index + 1).state
            else:
                network.store(read, kv, layout, index + 1)
                state = read
        verified.commit_kv()

    def propose(self, round: Round, level: int) -> None:
        layout = self._frontier.advance(round, fresh=level == 0, stepwise=True)
        batch, states = layout.batch, self._states.flatten(0, 1)
        first_place = self._first_place.add(batch.request, alpha=self._columns)
        output = self.networks[0].forward(states.index_select(0, first_place + batch.parent), round.kv, layout, 1)
        states.index_copy_(0, first_place + batch.place, output.state)
        self._frontier.branch(round, layout, round.ops.linear(output.final, self.head.matrix), self.head.tokens)


class Eagle(ChainedDrafter):
    def __init__(self, setup: Setup) -> None:
        network = EagleNetwork(setup.draft)
        super().__init__(setup, [network], network.head)


class Eagle3(ChainedDrafter):
    def __init__(self, setup: Setup) -> None:
        network = Eagle3Network(setup.draft)
        super().__init__(setup, [network], network.head)


def _neighbours(verified: Verified) -> tuple[Tensor, Tensor]:
    """The row [T] at the position before each row, where the batch has one; and each entry's last committed row [B]."""
    batch, shape, outcome = verified.layout.batch, verified.layout.shape, verified.outcome
    parent, last = batch.parent, outcome.path.amax(1)
    if shape.chunks:
        parent = torch.where(batch.branch > 0, parent, batch.place - 1)
        last = torch.cat([last[: shape.trees], outcome.advance[shape.trees :] - 1])
    row = torch.arange(shape.rows, dtype=torch.int32, device=parent.device)
    return (row - batch.place + parent).clamp(min=0), (batch.offset[:-1] + last).clamp(0, shape.rows - 1)
