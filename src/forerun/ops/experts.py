"""What a back end provides for a mixture of experts. The promises of `contract.py` hold here too.

Letters in shapes: T rows, H the hidden size, E experts, K experts chosen by each row. A *pair* is one row with one
of its choices, numbered row * K + choice.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from torch import Tensor

from forerun.ops.records import Linear


class Stack(NamedTuple):
    """The same matrix of several experts."""

    each: tuple[Linear, ...]
    whole: Linear  # like any one of them, but its tensors are indexed by expert first, and hold or locate its own


class Bank(NamedTuple):
    """The experts that one rank holds, and how rows choose among all ranks' experts."""

    gate_up: Stack  # GATED
    down: Stack  # PLAIN
    first: int  # the id of the first one held
    experts: int  # E, on all ranks
    chosen: int  # K
    renormalise: bool  # the softmax is over the chosen experts only

    @property
    def held(self) -> int:
        return len(self.down.each)


class ExpertOps(Protocol):
    def stack(self, matrices: Iterable[Linear], count: int) -> Stack:
        """Take over `count` packed matrices of one shape and format, without biases.

        Each is taken before the next is asked for, so no second copy piles up. Later writes to them reach the stack.
        """

    def mix(self, x: Tensor, logits: Tensor, bank: Bank, shared: Tensor | None, request: Tensor | None) -> Tensor:
        """The weighted sum [1, T, H], in fp32, of what each row of x [T, H] gets from its choices in the bank.

        `logits` [parts, T, E or E + 1] are summed in order. A row chooses the K greatest of the first E, the lower
        id winning a tie, and adds their outputs in that order. Then come the parts [parts, T, H] of a `shared`
        expert's output, times the sigmoid of the last logit.

        Rows whose `request` [T] is PADDING, or whose logits are not finite, run no expert and give anything.
        """
