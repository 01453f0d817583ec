"""DFLASH and DSPARK: a whole block of guesses from one pass, as a chain or as a tree."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.drafters.contract import Drafter, Needs, Round, Setup, Verified
from forerun.models.drafts.block import BlockNetwork
from forerun.models.drafts.heads import Conditioner, MarkovHead, Selector, has_confidence_head
from forerun.models.drafts.recognise import predicts_next
from forerun.ops.records import MAX_TOP, Draws, Top

# Where rows are independent, a runner-up is followed by the best tokens of so many rows after it.
_TAIL = 3


class BlockDrafter(Drafter):
    def __init__(self, setup: Setup, algorithm: str, guesses: int) -> None:
        super().__init__(setup)
        source, config = setup.draft, setup.draft.config
        self._network = network = BlockNetwork(source)
        self._conditioner: Conditioner | None = None
        if config.get("markov_rank") or has_confidence_head(source):
            self._conditioner = MarkovHead(source, network)
        elif config.get("selector_rank"):
            self._conditioner = Selector(source, network, setup.sampler)
        source.loader.weights.check_all_taken(but=("t2d", "verifier_"))

        self._guesses, self._rows = guesses, guesses + (not predicts_next(config, algorithm))
        self._branches = branches = min(setup.settings.speculative_eagle_topk, MAX_TOP, network.head.matrix.outputs)
        per_row = branches**2 if self._conditioner else 1 + (branches - 1) * (1 + _TAIL)
        kv = network.sizes.kv_shape
        self.needs = Needs(
            guesses, guesses * per_row, taps=network.taps, kv=kv, places=self._rows, rows=self._rows, learned=True
        )

    def observe(self, verified: Verified) -> None:
        self._network.store_context([verified.features[tap] for tap in self.needs.taps], verified.kv, verified.layout)
        verified.commit_kv()

    def propose(self, round: Round, level: int) -> None:
        anchors, layout = round.tree.token[:, 0].contiguous(), round.lay_out_blocks(self._rows)
        final = self._network.forward(anchors, round.kv, layout)[:, -self._guesses :]
        logits = self._network.logits(final)
        position = layout.batch.start[:, None] + torch.arange(
            1, self._guesses + 1, dtype=torch.int32, device=anchors.device
        )
        if self._conditioner is None:
            self._graft_independent(round, self._top(round, logits, position))
        else:
            graft = self._graft_chain if self._branches == 1 else self._graft_beam
            graft(round, self._conditioner, logits, final.float(), position)

    def _top(self, round: Round, logits: Tensor, position: Tensor) -> Top:
        """For logits [B, N, V] of the tokens at `position` [B, N]; the results are [B, N, K]."""
        request = round.entries.request[:, None].expand_as(position)
        draws = Draws(request.flatten().contiguous(), position.flatten().contiguous())
        tokens = self._network.head.tokens
        top = self.setup.sampler.top(logits.flatten(0, 1).contiguous(), self._branches, (round.tables, draws), tokens)
        return Top._make(field.unflatten(0, position.shape) for field in top)

    def _graft_independent(self, round: Round, top: Top) -> None:
        """The chain of best tokens, and each path that leaves it for one row. Two departures are rarely worth a row."""
        token, chance = top.token, top.logprob.exp()
        chain = round.graft(round.roots[:, None], token[:, None, :, 0], chance[:, None, :, 0], chain=True)[:, 0]
        if self._branches == 1:
            return

        def with_tails(values: Tensor) -> Tensor:
            tails = functional.pad(values[:, 1:, 0], (0, _TAIL)).unfold(1, _TAIL, 1)
            tails = tails[:, :, None].expand(-1, -1, self._branches - 1, -1)
            return torch.cat([values[:, :, 1:, None], tails], 3).flatten(1, 2)

        parents = torch.cat([round.roots[:, None], chain[:, :-1]], 1)
        under = parents[:, :, None].expand(-1, -1, self._branches - 1).flatten(1)
        round.graft(under, with_tails(token), with_tails(chance), chain=True)

    def _graft_chain(
        self, round: Round, conditioner: Conditioner, logits: Tensor, final: Tensor, position: Tensor
    ) -> None:
        """A beam of one path, which can leave all but the choice of tokens until after the loop."""
        tokens, logprobs, confidences, memory = [round.tree.token[:, :1]], [], [], None
        for row, at in enumerate(position.T.contiguous()):
            scores, confidence, memory = conditioner(logits[:, row], final[:, row], tokens[-1], memory)
            top = self._top(round, scores, at[:, None])
            tokens.append(top.token[:, 0])
            logprobs.append(top.logprob[:, 0])
            confidences += [] if confidence is None else [confidence]
        chance = torch.cat(logprobs, 1).exp()
        if confidences:
            chance = _trusted(torch.cat(confidences, 1), chance)
        round.graft(round.roots[:, None], torch.cat(tokens[1:], 1)[:, None], chance[:, None], chain=True)

    def _graft_beam(
        self, round: Round, conditioner: Conditioner, logits: Tensor, final: Tensor, position: Tensor
    ) -> None:
        """Row by row, condition on the last token of each of the likeliest paths."""
        under, previous, memory = round.roots[:, None], round.tree.token[:, :1], None
        likelihood = torch.ones(under.shape, device=under.device)
        for row in range(self._guesses):
            scores, confidence, memory = conditioner(logits[:, row], final[:, row], previous, memory)
            top = self._top(round, scores, position[:, row, None].expand_as(under))
            chance = top.logprob.exp()
            if confidence is not None:
                # The runners-up share what the head's confidence leaves over.
                sure = _trusted(confidence[..., None], chance[..., :1])
                chance = torch.cat([sure, chance[..., 1:] * (1 - sure) / (1 - chance[..., :1]).clamp(min=1e-6)], 2)
            nodes = round.graft(under, top.token, chance)
            if row + 1 < self._guesses:
                likelihood, best = (likelihood[..., None] * chance).flatten(1).topk(min(self._branches, round.breadth))
                under, previous = nodes.flatten(1).gather(1, best), top.token.flatten(1).gather(1, best)
                if memory is not None:
                    memory = memory.take_along_dim((best // self._branches)[..., None], 1)


def _trusted(confidence: Tensor, chance: Tensor) -> Tensor:
    """The head's confidence in place of the logits' `chance`, but NaN where that is."""
    return confidence.clamp(min=1e-6).add(chance, alpha=0)


class DFlash(BlockDrafter):
    def __init__(self, setup: Setup) -> None:
        assert setup.settings.speculative_block_size is not None
        super().__init__(setup, "DFLASH", setup.settings.speculative_block_size - 1)


class DSpark(BlockDrafter):
    def __init__(self, setup: Setup) -> None:
        assert setup.settings.speculative_block_size is not None
        super().__init__(setup, "DSPARK", setup.settings.speculative_block_size)
