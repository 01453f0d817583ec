"""Finding guesses in the text, merging them into trees, and ranking the nodes."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun.ops.records import (
    MAX_DEPTH,
    MAX_MATCH,
    NO_COST,
    VOTE_BITS,
    VOTE_FLOOR,
    VOTE_HIGHEST,
    VOTE_LOWEST,
    VOTE_PASSED,
    VOTE_STEP,
    Guesses,
    Picks,
    Places,
    Tables,
    Tree,
)


def match(tables: Tables, request: Tensor, tree: Tree, under: Tensor, rivals: int, depth: int) -> tuple[Tensor, Tensor]:
    entry = torch.arange(len(request), device=request.device)
    text = tables.tokens[request]  # [B, P]
    root = tables.length[request]
    end = torch.arange(text.shape[1], device=text.device)  # a match's last position

    # Compare backwards: first up the tree's path, then on through the text before the root.
    alike = (end < root[:, None]) & (under >= 0)[:, None]
    length = torch.zeros_like(text)
    node, position = under.clamp(min=0), root
    for back in range(MAX_MATCH):
        wanted = torch.where(node > 0, tree.token[entry, node], text[entry, position.clamp(min=0)])
        alike = alike & (functional.pad(text, (back, 0), value=-1)[:, : len(end)] == wanted[:, None])
        length += alike
        position = position - (node == 0).int()
        node = torch.where(node > 0, tree.parent[entry, node], 0)

    step = torch.arange(depth, device=text.device)
    following = text.roll(-1, 1)
    tokens, lengths = [], []
    for _ in range(rivals):
        best = (length.long() * len(end) + end).argmax(1)
        matched = length[entry, best]
        # A match near the end runs out of text, so it repeats what lies between.
        source = best[:, None] + 1 + step % (root - best).clamp(min=1)[:, None]
        tokens.append(text.gather(1, source * (matched > 0)[:, None]) * (matched > 0)[:, None])
        lengths.append(matched)
        length = length * (following != tokens[-1][:, :1])
    return torch.stack(tokens, 1), torch.stack(lengths, 1)


def graft(tree: Tree, guesses: Guesses, voter: int, chain: bool) -> Tensor:
    entries, capacity = tree.token.shape
    groups, group_size = guesses.token.shape
    entry = torch.arange(entries, device=tree.token.device)
    node = torch.arange(capacity, dtype=torch.int32, device=entry.device)
    level = ((guesses.chance.clamp(1e-6, 1 - 1e-6).logit() - VOTE_FLOOR) / VOTE_STEP).floor().nan_to_num()
    level = (level + VOTE_LOWEST).clamp(VOTE_LOWEST, VOTE_HIGHEST).int()
    shift = voter * VOTE_BITS
    grafted = tree.size.new_full((groups + 1, group_size), -1)  # the extra group takes what padding computes

    def vote(chosen: Tensor, level: Tensor | int) -> None:
        before = tree.votes >> shift & VOTE_HIGHEST
        tree.votes.add_(((level - before).clamp(min=0) << shift) * chosen)

    for turn in range(guesses.most):
        live = guesses.offset[:-1] + turn < guesses.offset[1:]
        group = (guesses.offset[:-1] + turn) * live
        parent = torch.where(live, guesses.under[group], -1)
        tree.dropped.add_((guesses.chance[group].isnan() & (parent >= 0)[:, None]).sum())
        for k in range(group_size):
            token = guesses.token[group, k]
            depth = tree.depth[entry, parent] + 1
            children = (node < tree.size[:, None]) & (tree.parent == parent[:, None]) & (parent >= 0)[:, None]
            valid = (parent >= 0) & (guesses.chance[group, k] > 0) & (depth <= tree.room)
            known, twin = (children & (tree.token == token[:, None])).max(1)
            added = valid & ~known & (tree.size < capacity)
            child = torch.where(added, tree.size, torch.where(valid & known, twin.int(), -1))
            fresh = added[:, None] & (node == child[:, None])
            for field, value in (tree.token, token), (tree.parent, parent), (tree.depth, depth):
                field.copy_(torch.where(fresh, value[:, None], field))
            tree.votes.masked_fill_(fresh, 0)
            tree.size.add_(added)
            vote(node == child[:, None], level[group, k, None])
            grafted[torch.where(live, group, groups), k] = child
            if chain:
                parent = child
            else:
                vote(children, VOTE_PASSED)

    # Sum prices along each path by doubling the jump toward the root.
    below_root = (node > 0) & (node < tree.size[:, None])
    cost = tree.price[tree.votes * below_root] * below_root
    above = (tree.parent * below_root).long()
    for _ in range(MAX_DEPTH.bit_length()):
        cost, above = cost + cost.gather(1, above), above.gather(1, above)
    tree.cost.copy_(cost)
    return grafted[:groups]


def rank(tree: Tree, places: Places, width: int, fresh: bool, stepwise: bool) -> Picks:
    if fresh:
        places.place.fill_(-1)
        places.used.zero_()
    capacity = tree.token.shape[1]
    node = torch.arange(capacity, device=tree.token.device)
    in_use = node < tree.size[:, None]
    eligible = in_use & (places.place < 0)
    if stepwise:
        eligible &= (node == 0) | (places.place.gather(1, (tree.parent * in_use).clamp(min=0).long()) >= 0)
    cost, order = torch.where(eligible, tree.cost, NO_COST).sort(dim=1, stable=True)
    cost, order = cost[:, :width].contiguous(), order[:, :width]
    found = cost < NO_COST
    place = places.used[:, None] + torch.arange(width, dtype=torch.int32, device=node.device)
    places.place.scatter_(1, order, torch.where(found, place, places.place.gather(1, order)))
    count = found.sum(1, dtype=torch.int32)
    places.used.add_(count)
    return Picks(torch.where(found, order.int(), -1), cost, count)
