"""NEXTN: the target's own multi-token prediction modules. One is reused at every level, as in EAGLE; with
multi-layer EAGLE, module j guesses token j + 1 of a chain."""

from dataclasses import replace

import torch

from forerun.drafters.contract import Round, Setup
from forerun.drafters.eagle import ChainedDrafter
from forerun.models.drafts.mtp import MtpNetwork
from forerun.ops.records import MAX_TOP


class Nextn(ChainedDrafter):
    def __init__(self, setup: Setup) -> None:
        settings, source = setup.settings, setup.draft
        modules = settings.speculative_num_steps if settings.enable_multi_layer_eagle else 1
        chained = settings.enable_multi_layer_eagle and settings.speculative_chain_modules
        rope = setup.target.sizes.rope_table(setup.positions, setup.ops.device)
        networks = [MtpNetwork(source, index, rope, normed_state=not chained) for index in range(modules)]
        super().__init__(setup, networks, source.target_head(), chained)
        if modules > 1:
            self.needs = replace(self.needs, places=modules, repeats=False)
            # By entry: the chain's tokens from the root on, its last node, and the states that the next module reads.
            self._chain, self._tip = setup.zeros(setup.rows, modules + 1), setup.zeros(setup.rows, 1)
            self._handed = setup.zeros(setup.rows, modules, networks[0].sizes.hidden, dtype=torch.float32)

    def propose(self, round: Round, level: int) -> None:
        if len(self.networks) == 1:
            super().propose(round, level)
            return
        # A module has KV only for committed positions, so it runs the whole chain so far.
        trees, rows = len(round.roots), level + 1
        chain, tip, handed = self._chain[:trees], self._tip[:trees], self._handed[:trees]
        if level == 0:
            chain[:, 0], tip[:, 0] = round.tree.token[:, 0], round.roots
        layout = round.lay_out_blocks(rows)
        layout = layout._replace(batch=layout.batch._replace(token=chain[:, :rows].flatten().contiguous()))
        read = torch.cat([self.before_root(level)[round.entries.request, None], handed[:, :level]], 1)
        output = self.networks[level].forward(read.flatten(0, 1), round.kv[level : level + 1], layout, rows)
        handed[:, :rows] = output.state.view_as(read) if self._chained else read

        logits = round.ops.linear(layout.sampled(output.final), self.head.matrix)
        branches = min(self.setup.settings.speculative_eagle_topk, MAX_TOP, logits.shape[1])
        top = self.setup.sampler.top(logits, branches, (round.tables, layout.batch.draws), self.head.tokens)
        nodes = round.graft(tip, top.token[:, None], top.logprob.exp()[:, None])
        chain[:, rows], tip[:, 0] = top.token[:, 0], nodes[:, 0, 0]
