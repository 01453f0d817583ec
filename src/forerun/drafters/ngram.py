"""NGRAM: continue earlier places in the request's own text, and recycle the target's past top choices."""

from collections import OrderedDict

import torch
from torch import Tensor

from forerun.drafters.contract import Drafter, Needs, Round, Seated, Setup, Verified
from forerun.ops.records import COST_PER_BIT, MAX_DEPTH, MAX_MATCH, NO_COST, VOTE_BITS, VOTE_HIGHEST
from forerun.runtime.tables import PlaceTable

_SUFFIX, _RECYCLED = 0, 1  # voters

_RIVALS = 3
_CHOICES = 4  # kept per token
_RECALLS = 2  # rounds of recycling, each below this many nodes:
_RECALL_WIDTH = 3
_BUCKETS = 8192
_SHARED_MEMORIES = 32


class Ngram(Drafter):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        depth = min(setup.settings.speculative_num_draft_tokens - 1, MAX_DEPTH)
        guesses = (_RIVALS + 1) * depth + (_RECALLS + 1) * _RECALL_WIDTH * _CHOICES
        self.needs = Needs(depth, guesses, extends=True, voters=2)
        self._chance = _suffix_chances(depth).to(setup.ops.device)
        self._rival = torch.arange(_RIVALS, device=setup.ops.device)
        self._recalled = PlaceTable(setup.rows, setup.ops.device)

        # A memory maps a token to what the target last ranked highest after it. Each table row has a private
        # one, and requests that name a salt share one of those that follow.
        memories = setup.rows + _SHARED_MEMORIES
        self._choices = setup.zeros(memories * _BUCKETS, min(_CHOICES, setup.target.sizes.vocabulary))
        self._logprobs = setup.zeros(*self._choices.shape, dtype=torch.float32)
        self._first_bucket = setup.zeros(setup.rows, dtype=torch.int64)
        self._shared: OrderedDict[str | None, int] = OrderedDict()
        self._memory_of = [0] * setup.rows

    def admit(self, seated: Seated) -> None:
        row, salt = seated.row, seated.salt
        shares = salt is not None or self.setup.settings.speculative_share_lookup
        if not shares:
            self._use(row, self._cleared(row))
            return
        if salt not in self._shared:
            memory = self.setup.rows + len(self._shared)
            if len(self._shared) == _SHARED_MEMORIES:
                _, memory = self._shared.popitem(last=False)
                for other in [other for other, used in enumerate(self._memory_of) if used == memory]:
                    self._use(other, self._cleared(other))
            self._shared[salt] = self._cleared(memory)
        self._shared.move_to_end(salt)
        self._use(row, self._shared[salt])

    def forget(self) -> None:
        self._shared.clear()

    def propose(self, round: Round, level: int) -> None:
        self._continue_text(round, round.roots, _RIVALS)
        for recall in range(_RECALLS):
            self._recall(round, fresh=recall == 0)

    def extend(self, round: Round) -> None:
        # Continue the best branch that the text has not already supplied, counting depth in its favour.
        tree = round.tree
        node = torch.arange(tree.cost.shape[1], device=tree.cost.device)
        suffix_votes = VOTE_HIGHEST << (round.voter + _SUFFIX) * VOTE_BITS
        closed = (node >= tree.size[:, None]) | (tree.votes & suffix_votes != 0)
        tip = (tree.cost - tree.depth * COST_PER_BIT).masked_fill(closed, NO_COST).argmin(1)
        self._continue_text(round, torch.where(tip > 0, tip, -1).int(), 1)
        self._recall(round, fresh=True)

    def observe(self, verified: Verified) -> None:
        if not verified.drafted:
            return
        batch = verified.layout.batch
        top = self.setup.sampler.top(verified.logits, self._choices.shape[1], None, None)
        bucket = self._bucket(batch.draws.request, verified.layout.sampled(batch.token))
        self._choices.index_copy_(0, bucket, top.token)
        self._logprobs.index_copy_(0, bucket, top.logprob)

    def _continue_text(self, round: Round, under: Tensor, rivals: int) -> None:
        token, length = round.ops.match(
            round.tables, round.entries.request, round.tree, under, rivals, self.needs.depth
        )
        chance = self._chance[self._rival[:rivals], length]
        round.graft(under[:, None].expand(-1, rivals), token, chance, chain=True, voter=_SUFFIX)

    def _recall(self, round: Round, fresh: bool) -> None:
        node = round.ops.rank(round.tree, self._recalled.of(round.tree), _RECALL_WIDTH, fresh, False).node
        bucket = self._bucket(round.entries.request[:, None], round.tree.token.gather(1, node.clamp(min=0).long()))
        # The same token stood in another context, so trust the target's choices there only in part.
        round.graft(node, self._choices[bucket], self._logprobs[bucket].exp() * 0.5, voter=_RECYCLED)

    def _bucket(self, row: Tensor, token: Tensor) -> Tensor:
        return self._first_bucket[row] + (token & _BUCKETS - 1)

    def _use(self, row: int, memory: int) -> None:
        self._memory_of[row] = memory
        self._first_bucket[row].fill_(memory * _BUCKETS)

    def _cleared(self, memory: int) -> int:
        self._logprobs[memory * _BUCKETS : (memory + 1) * _BUCKETS].fill_(-torch.inf)
        return memory


def _suffix_chances(depth: int) -> Tensor:
    """[rival, matched length, step]: a copy is likelier to go on the longer it has run. Calibration refines this."""
    length = torch.arange(MAX_MATCH + 1.0)[:, None]
    run = (length + torch.arange(depth)).clamp(max=MAX_MATCH)
    odds = (0.2 * run**1.7 * (length > 0)).repeat(_RIVALS, 1, 1)
    odds[1:, :, 0] = odds[1:, :, 0].clamp(max=1) / 4  # a better match says otherwise
    return odds / (1 + odds)
