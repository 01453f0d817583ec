"""A drafter that has been told the answers, and is right for just as many tokens as a test wants."""

from importlib.metadata import EntryPoint

import torch

from forerun.drafters import registry
from forerun.drafters.contract import Drafter, Needs

DEPTH, SCRIPTS = 6, 64
PINNED = {"speculative_algorithm": "SCRIPTED", "speculative_adaptive": False, "speculative_num_draft_tokens": 12}


class Scripted(Drafter):
    """Decoys outrank the true chain, so that an accepted path's KV has to move."""

    needs = Needs(depth=DEPTH, guesses=DEPTH + 4, learned=True)

    def __init__(self, setup):
        super().__init__(setup)
        self.texts = setup.zeros(SCRIPTS, setup.positions)
        self.right = setup.zeros(SCRIPTS, setup.positions)  # by the root's position; -1 for no guesses at all
        self.chance = setup.zeros(1, dtype=torch.float32) + 0.8

    def propose(self, round, level):
        request, vocabulary = round.entries.request, self.setup.target.sizes.vocabulary
        script, root = round.tables.seed[request, None] % SCRIPTS, round.tables.length[request, None]
        step = torch.arange(DEPTH, dtype=torch.int32, device=root.device)
        truth, right = self.texts[script, root + 1 + step], self.right[script, root]
        roots = torch.where(right >= 0, round.roots[:, None], -1)
        decoys = (truth[:, None, :2] + 2) % vocabulary
        round.graft(roots, decoys, torch.full(decoys.shape, 0.95, device=root.device), chain=True)
        guess = ((truth + (step >= right)) % vocabulary)[:, None]
        round.graft(roots, guess, self.chance.expand(guess.shape), chain=True)


def install(monkeypatch):
    point = EntryPoint("scripted", "tests.engine.scripted:Scripted", registry.GROUP)
    monkeypatch.setattr(registry, "entry_points", lambda group: [point])


def drafter_of(core):
    return core.launcher.verifier.speculator.lineup.drafters[-1]


def teach(core, job, tokens, right):
    """`right` is one count for every step, or a count for each position."""
    drafter, text = drafter_of(core), torch.tensor(job.prompt + tokens)
    drafter.texts[job.id, : len(text)] = text
    drafter.right[job.id, : len(text)] = torch.as_tensor(right)
