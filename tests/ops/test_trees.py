"""Lookup, merging and ranking, against loops over Python lists."""

import math
import random

import pytest
import torch

from forerun.ops.records import MAX_MATCH, NO_COST, VOTE_FLOOR, VOTE_STEP, Guesses
from forerun.runtime.tables import make_places
from tests.ops.scenes import copy_to, ints, lineage, random_forest, tables_of, tree_of


@pytest.mark.parametrize("seed", range(4))
def test_match(backend, seed):
    rng, rivals, depth = random.Random(seed), 3, 6
    texts = [[rng.randrange(3) for _ in range(length)] for length in (1, 2, 9, 1300, 40)]
    texts += [[1, 2] * 30, [0, 1, 2, 3]]
    forests = [random_forest(rng, text[-1], 6, 3, 4) for text in texts]
    under = [rng.randrange(len(forest)) * (seed % 2) for forest in forests]
    under[4] = -1
    tables = tables_of([text + [1] * 5 for text in texts], [len(text) - 1 for text in texts], 1400)
    arguments = tables, ints(range(1, 8)), tree_of(forests), ints(under), rivals, depth
    tokens, lengths = backend.ops().match(*copy_to(arguments, backend.device))

    for entry, text in enumerate(texts):
        ending = text + [forests[entry][node][1] for node in lineage(forests[entry], under[entry])[1:]]
        found = []
        for end in range(len(text) - 1) if under[entry] >= 0 else ():
            alike = [n for n in range(1, min(MAX_MATCH, end + 1) + 1) if text[end + 1 - n : end + 1] == ending[-n:]]
            found += [(max(alike), end)] if alike else []
        expected = {}
        for length, end in sorted(found, reverse=True):
            expected.setdefault(text[end + 1], ((text[end + 1 :] * depth)[:depth], length))
        expected = [*expected.values(), *[([0] * depth, 0)] * rivals][:rivals]
        assert list(zip(tokens[entry].tolist(), lengths[entry].tolist(), strict=True)) == expected


def chance_at(level):
    return 1 / (1 + math.exp(-VOTE_FLOOR - VOTE_STEP * (level - 1.5)))


@pytest.mark.parametrize("seed", range(4))
def test_graft(backend, seed):
    ops, rng, capacity = backend.ops(), random.Random(seed), 16
    tree = tree_of([[(-1, 0, 0)], [], [(-1, 0, 0)], [(-1, 0, 0)]], capacity)
    room = [8, 0, 2, 0]
    tree.room[:] = ints(room)
    price = [rng.randint(1, 500) for _ in tree.price]
    tree.price[:] = ints(price)
    tree = copy_to(tree, ops.device)
    models = [[{"parent": -1, "token": 0, "depth": 0, "votes": [0, 0]}] * (entry != 1) for entry in range(4)]
    dropped = 0

    for _ in range(7):
        voter, chain, size = rng.randrange(2), rng.random() < 0.5, rng.randint(1, 4)
        offset, under, tokens, chances, expected = [0], [], [], [], []
        for entry, nodes in enumerate(models):
            for parent in [rng.randrange(-1, len(nodes)) for _ in range(rng.randint(0, 3) if nodes else 0)]:
                levels = [rng.choice([*range(17), 0, math.nan]) for _ in range(size)]
                under.append(parent)
                tokens.append([rng.randrange(4) for _ in range(size)])
                chances.append([level and chance_at(level) for level in levels])
                expected.append([])
                dropped += sum(map(math.isnan, levels)) * (parent >= 0)
                for token, level in zip(tokens[-1], levels, strict=True):
                    children = {node["token"]: i for i, node in enumerate(nodes) if node["parent"] == parent >= 0}
                    child = -1
                    if parent >= 0 and level > 0 and nodes[parent]["depth"] < room[entry]:
                        child = children.get(token, len(nodes) if len(nodes) < capacity else -1)
                    if child == len(nodes):
                        depth = nodes[parent]["depth"] + 1
                        nodes.append({"parent": parent, "token": token, "depth": depth, "votes": [0, 0]})
                    if child >= 0:
                        nodes[child]["votes"][voter] = max(nodes[child]["votes"][voter], min(max(level, 2), 15))
                    for sibling in () if chain else children.values():
                        nodes[sibling]["votes"][voter] = max(nodes[sibling]["votes"][voter], 1)
                    expected[-1].append(child)
                    parent = child if chain else parent
            offset.append(len(under))
        guesses = Guesses(ints(offset), ints([*under, 0]), ints([*tokens, [1] * size]), None, 3)  # and a padding group
        guesses = guesses._replace(chance=torch.tensor([*chances, [0.5] * size]))
        assert ops.graft(tree, copy_to(guesses, ops.device), voter, chain).tolist()[:-1] == expected

        assert tree.size.tolist() == [len(nodes) for nodes in models]
        for entry, nodes in enumerate(models):
            for index, node in enumerate(nodes):
                votes = node["votes"][0] + 16 * node["votes"][1]
                node["cost"] = index and nodes[node["parent"]]["cost"] + price[votes]
                got = [int(field[entry, index]) for field in tree[2:7]]
                assert got == [node["token"], node["parent"], node["depth"], votes, node["cost"]]
    assert int(tree.dropped) == dropped


@pytest.mark.parametrize("stepwise", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_rank(backend, seed, stepwise):
    ops, rng = backend.ops(), random.Random(seed)
    forests = [random_forest(rng, 0, nodes, 9, 8) for nodes in (1, 5, 32)] + [[]]
    tree = copy_to(tree_of(forests), ops.device)
    places = make_places(tree)
    places.place.fill_(3)
    places.used.fill_(9)
    orders = [[] for _ in forests]
    for turn, width in enumerate([3, 1, 6, 32]):
        picks = ops.rank(tree, places, width, turn == 0, stepwise)
        for entry, (forest, order) in enumerate(zip(forests, orders, strict=True)):
            costs = tree.cost[entry].tolist()
            free = [n for n in range(len(forest)) if n not in order and (not stepwise or forest[n][0] in [-1, *order])]
            best = sorted(free, key=costs.__getitem__)[:width]
            order += best
            assert picks.node[entry].tolist() == best + [-1] * (width - len(best))
            assert picks.cost[entry].tolist() == [costs[node] for node in best] + [NO_COST] * (width - len(best))
            assert (picks.count[entry], places.used[entry]) == (len(best), len(order))
            assert places.place[entry].tolist() == [order.index(n) if n in order else -1 for n in range(32)]
