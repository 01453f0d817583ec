"""Walking a tree must leave no trace in a grammar's matcher. The oracle is one that never rolls back."""

import itertools
import random

import llguidance
import numpy as np
import pytest

from forerun.engine import grammar as engine
from forerun.engine.masks import Node
from forerun.grammar import operations
from tests import tiny

TOKENIZER = llguidance.LLTokenizer(tiny.byte_tokenizer().backend_tokenizer.to_str(), tiny.VOCABULARY, tiny.END)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


@pytest.mark.parametrize(
    "grammar",
    [
        'start: (A DIGITS "!" | B DIGITS "?")+ "."\nA: /a/\nB: /b/\nDIGITS: /0+/',
        'start: /[ab]*/ <|end|> /[ab]+/ "!"',
        'start: word+\nword[stop="!"]: /[ab]*/',
    ],
    ids=["one-lexeme-in-two-branches", "past-an-end-token", "no-rollback"],
)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("max_visits", [8, 1000])
def test_each_node_gets_the_mask_of_its_own_path(grammar, seed, max_visits):
    rng, text = random.Random(seed), []
    constraint = engine.Constraint(operations.compile_grammar(TOKENIZER, grammar), tiny.VOCABULARY)

    def truth(path):
        matcher = llguidance.LLMatcher(TOKENIZER, grammar)
        assert matcher.consume_tokens(path)
        return allowed(matcher.compute_bitmask())

    def guesses(path, depth):
        tokens = [token for token in truth(path) if depth and token != tiny.END and rng.random() < 0.8]
        return [Node(token, 1, 1, guesses([*path, token], depth - 1)) for token in tokens]

    def check(node, path, masks):
        assert allowed(masks[node]) == truth(path)
        for child in node.children:
            check(child, [*path, child.token], masks)

    def limit_visits():
        visit_limit, visit_indices = rng.randint(0, max_visits), itertools.count()
        return lambda: next(visit_indices) < visit_limit

    for _ in range(30):
        root = Node(0, 0, 0, guesses(text, 2))
        constraint.correct(root, 3, lambda: True)
        check(root, text, constraint.masks(root, limit_visits()))
        for _ in range(rng.randint(1, 3)):
            text.append(rng.choice(truth(text)))
            if finish := constraint.commit(text[-1]):
                assert finish == "grammar"
                return
