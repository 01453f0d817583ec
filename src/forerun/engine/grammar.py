"""Following a request's grammar on the host: along its committed tokens, and down every branch of its tree."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from forerun.engine.masks import Node
from forerun.engine.messages import Finish
from forerun.grammar.operations import CompiledGrammar


class Constraint:
    """A matcher that stands at a request's last committed token, whatever has been tried in between."""

    def __init__(self, grammar: CompiledGrammar, vocab_size: int, stop_token_ids: Iterable[int] = ()) -> None:
        """`vocab_size` is the model's. Special tokens in `stop_token_ids` are allowed wherever the text is complete."""
        tokenizer = grammar.tokenizer
        self._start, self._matcher, self._ends = grammar.matcher, grammar.matcher.deep_copy(), set(tokenizer.eos_tokens)
        self._extra_stop_ids = set(filter(tokenizer.is_special_token, stop_token_ids)) - self._ends
        self._vocab_size, self._has_excess_tokens = vocab_size, tokenizer.vocab_size > vocab_size
        self._committed: list[int] = []
        self._guessing = True
        self._failure: str | None = None
        self._root_mask: np.ndarray | None = None
        self._set_root_mask(self._adapt_bitmask(grammar.first_bitmask))

    @property
    def error(self) -> str | None:
        return self._matcher.get_error() or self._failure

    @property
    def has_root_mask(self) -> bool:
        return self._root_mask is not None

    def compute_root_mask(self) -> np.ndarray:
        """Return the mask after the last committed token, which is cached until the next commit."""
        return self._set_root_mask(self._mask()) if self._root_mask is None else self._root_mask

    def fail(self, reason: str) -> None:
        """Make the next commit return "error"."""
        self._failure, self._guessing = reason, False

    def commit(self, token: int) -> Finish | None:
        self._committed.append(token)
        self._root_mask = None
        if self._failure:
            return "error"
        if token in self._extra_stop_ids and self._matcher.is_accepting():
            return "grammar"
        if token in self._ends:  # a grammar may go on after one, but a rollback to that point would corrupt the matcher
            self._guessing = False
        # A matcher that has failed allows only the end token, and takes that without complaint.
        if not self._matcher.consume_token(token) or self._matcher.is_error():
            return "error"
        return "grammar" if self._matcher.is_stopped() else None

    def correct(self, root: Node, room: int, may_visit: Callable[[], bool]) -> None:
        """Drop the illegal guesses, and add the tokens that the grammar forces, to a depth of `room`.

        Nodes are also dropped once `may_visit` returns False.
        """

        def visit(node: Node, room: int, forced: list[int]) -> None:
            if not room or not may_visit():
                node.children = []
                return
            if forced := forced or self._matcher.compute_ff_tokens():
                guessed = next((child.children for child in node.children if child.token == forced[0]), [])
                node.children = [Node(forced[0], 1, 0, guessed)]
            below = partial(visit, room=room - 1, forced=forced[1:])
            node.children = [child for child in node.children if may_visit() and self._step_into(child, below)]

        self._speculatively(root, lambda: visit(root, room if self._guessing else 0, []))

    def masks(self, root: Node, may_visit: Callable[[], bool]) -> dict[Node, np.ndarray]:
        """The bits of the tokens allowed after each node. Nodes that get none are dropped, as in `correct`."""
        found = {root: self.compute_root_mask()}

        def visit_child(node: Node) -> None:
            mask = self._mask()
            if not self._has_excess_tokens or mask.any():
                found[node] = mask
                visit_children(node)

        def visit_children(node: Node) -> None:
            for child in node.children:
                # llguidance keeps its last mask through a rollback, and would return it for an equal state on another
                # branch. Recomputing the parent's mask before the next branch, or the next step, replaces it.
                is_visited = may_visit() and self._step_into(child, visit_child)
                if is_visited and (node is root or (child is not node.children[-1] and may_visit())):
                    self._matcher.compute_bitmask()
            node.children = [child for child in node.children if child in found]

        self._speculatively(root, lambda: visit_children(root))
        return found

    def _mask(self) -> np.ndarray:
        return self._adapt_bitmask(self._matcher.compute_bitmask())

    def _adapt_bitmask(self, bitmask: bytes) -> np.ndarray:
        """Add the job's stop tokens, and remove the tokens that the model has no logits for."""
        mask = np.frombuffer(bytearray(bitmask), np.uint8)
        if self._extra_stop_ids and self._matcher.is_accepting():
            for token in self._extra_stop_ids:
                mask[token // 8] |= 1 << token % 8
        if self._has_excess_tokens:
            mask[self._vocab_size // 8] &= (1 << self._vocab_size % 8) - 1
            mask[self._vocab_size // 8 + 1 :] = 0
        return mask

    def _set_root_mask(self, mask: np.ndarray) -> np.ndarray:
        if self._has_excess_tokens and not mask.any():
            self.fail(f"it allows only tokens beyond the model's vocab_size of {self._vocab_size}")
            mask[0] = 1  # The sampler needs one finite logit. `commit` discards the token.
        self._root_mask = mask
        return mask

    def _step_into(self, child: Node, visit: Callable[[Node], None]) -> bool:
        """Visit a child while standing at it, unless it is illegal or nothing can follow it."""
        matcher = self._matcher
        if child.token >= self._vocab_size or child.token in self._extra_stop_ids:
            return False
        # An illegal token would break the matcher for good, and an end token cannot always be rolled back.
        if child.token in self._ends or not matcher.validate_tokens([child.token]):
            return False
        matcher.consume_token(child.token)
        if goes_on := not matcher.is_stopped():
            visit(child)
        matcher.rollback(1)
        return goes_on

    def _speculatively(self, root: Node, walk: Callable[[], None]) -> None:
        """A guess may meet a limit that the committed text never would, and some grammars allow no rollback.

        Then start over, and take no more guesses, since each new start replays the whole answer.
        """
        if self._matcher.is_error():  # The committed text caused this, so a replay would not help.
            root.children = []
            return
        walk()
        if self._matcher.is_error():
            root.children, self._guessing = [], False
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._committed)
