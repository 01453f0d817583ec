"""Looking at what a core's drafter proposes, and holding that against its reference."""

from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
import torch

from forerun.engine.forest import level_of
from forerun.engine.messages import Job
from forerun.ops.records import VOTE_FLOOR, VOTE_HIGHEST, VOTE_LOWEST, VOTE_STEP
from forerun.ops.torch.sampler import gumbel
from tests.engine.driving import job, together

EXACT = {"dtype": "float32", "speculative_draft_model_quantization": "unquant"}
TOLERANCE = 2e-3


def pinned(pairing, branches, **more):
    """The settings for a fixed shape. A block drafter takes its depth from its config."""
    shape = {"speculative_adaptive": False, "speculative_eagle_topk": branches}
    if pairing.algorithm not in ("DFLASH", "DSPARK"):
        shape["speculative_num_steps"] = pairing.depth
    return pairing.settings | shape | more


def alone(pairing, branches, **more):
    return pinned(pairing, branches, speculative_algorithm=pairing.algorithm, **more)


class Proposal(NamedTuple):
    job: Job
    text: tuple  # up to the root
    room: int
    guesses: dict  # by the path that they follow: {token: vote}


def watch(core, name, paused=lambda step: False):
    """A list that gains the named drafter's part of every tree. Nothing is drafted in `paused` steps."""
    verifier, proposals, steps = core.launcher.verifier, [], Counter()
    speculator, tables, propose = verifier.speculator, verifier.state.tables, verifier.speculator.propose
    voter = speculator.lineup.voter_names.index(name)

    def watched(plan, trees, context, budget):
        steps["all"] += 1
        proposed = propose(plan, trees, context, None if paused(steps["all"]) else budget)
        tree = speculator.tree(trees)
        for index, entry in enumerate(plan.trees if proposed.stages else []):
            text = tuple(tables.tokens[entry.row, : int(tables.length[entry.row]) + 1].tolist())
            nodes = (
                field[index, 1 : int(tree.size[index])].tolist() for field in (tree.token, tree.parent, tree.votes)
            )
            paths, guesses = [()], defaultdict(dict)
            for token, parent, votes in zip(*nodes, strict=True):
                paths.append((*paths[parent], token))
                if level_of(votes, voter) >= VOTE_LOWEST:
                    guesses[paths[parent]][token] = level_of(votes, voter)
            proposals.append(Proposal(entry.job, text, int(tree.room[index]), guesses))
        return proposed

    speculator.propose = watched
    return proposals


def assert_as_the_reference(proposals, pairing, branches, allowed=None):
    """Below any node, the guesses are the reference's best, with its probabilities. Every depth is reached."""
    assert len(proposals) > 5
    for request, text, room, guesses in proposals:
        assert not room or len(guesses[()]) == branches
        if branches == 1:
            assert len(guesses) == min(room, pairing.depth)
        for path, votes in guesses.items():
            scores = _scores(pairing.draft.logits(text, path), request.sampling, len(text) + len(path), allowed)
            tokens, where = sorted(votes, key=lambda token: -scores[token]), f"after {len(text)} tokens and {path}"
            assert scores[tokens].tolist() == pytest.approx(scores.topk(len(tokens)).values, abs=TOLERANCE), where
            chance = scores.double().softmax(0)[tokens]
            if (sure := pairing.draft.confidence(text, path)) is not None:
                chance = torch.cat([torch.tensor([sure]), chance[1:] * (1 - sure) / (1 - chance[0]).clamp(min=1e-6)])
            level = ((chance.logit() - VOTE_FLOOR) / VOTE_STEP + VOTE_LOWEST - 0.5).clamp(VOTE_LOWEST, VOTE_HIGHEST)
            assert [votes[token] for token in tokens] == pytest.approx(level.tolist(), abs=0.6), where
    assert {len(path) for proposal in proposals for path in proposal.guesses} >= set(range(pairing.depth))


def _scores(logits, sampling, position, allowed):
    tokens = torch.arange(len(logits))
    if allowed is not None:
        logits = logits.masked_fill(~torch.isin(tokens, torch.tensor(allowed)), -torch.inf)
    if not sampling.temperature:
        return logits
    return logits / sampling.temperature + gumbel(torch.tensor([sampling.seed]), torch.tensor([position]), tokens)[0]


def served_chain(launch, pairing, prompt, monkeypatch):
    """The text up to the first root, and the tokens and logits [depth, outputs] of the chain drafted there."""
    core = launch(**alone(pairing, 1, disable_cuda_graph=True, **EXACT))
    sampler, seen = core.launcher.verifier.sampler, []
    top = sampler.top

    def spy(logits, k, noise, vocabulary):
        if noise is not None:
            seen.append(logits[: int((noise[1].request > 0).sum())].cpu().clone())
        return top(logits, k, noise, vocabulary)

    monkeypatch.setattr(sampler, "top", spy)
    proposals = watch(core, pairing.algorithm)
    together(core, [job(0, prompt, pairing.depth + 2)])
    _, text, _, guesses = proposals[0]
    path = max(guesses, key=len)
    return text, (*path, *guesses[path]), torch.cat(seen)[: pairing.depth]
