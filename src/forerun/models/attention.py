"""An attention sublayer, or one rank's heads of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.models.architecture import Architecture
from forerun.models.weights import Cut, Loader
from forerun.ops.contract import Ops
from forerun.ops.records import Linear, Role, Rotary
from forerun.runtime.layout import Layout


@dataclass(frozen=True)
class Attention:
    ops: Ops
    qkv: Linear
    rotary: Rotary
    output: Linear
    gates: int  # outputs of `qkv` before the queries

    @classmethod
    def load(cls, loader: Loader, sizes: Architecture, rope: Tensor, inputs: int) -> "Attention":
        size, order, (heads, kv_heads) = sizes.head_size, _head_order(sizes), sizes.own_heads
        mixed, values = _heads(sizes.heads, heads, size), _heads(sizes.kv_heads, kv_heads, size)
        queries, keys = mixed, values
        if len(sizes.rope.frequencies) < size // 2 or sizes.output_gate:
            # With a gate, q_proj holds each head's query and then its gate.
            stride = size * (1 + sizes.output_gate)
            gates = [_within(heads, stride, torch.arange(size, stride))]
            queries = Cut(sizes.heads * stride, torch.cat([*gates, _within(heads, stride, order)]))
            keys = Cut(values.stored, _within(kv_heads, size, order))

        def norm(name: str, scale: float) -> Tensor | None:
            def gain(stored: Tensor) -> Tensor:
                return (stored[order] + sizes.centred_norms) * scale

            return loader.tensor(f"{name}.weight", size, made=gain) if sizes.qk_norm else None

        return cls(
            loader.ops,
            loader.linear({"q_proj": queries, "k_proj": keys, "v_proj": values}, inputs, Role.PLAIN, sizes.qkv_bias),
            Rotary(rope, norm("q_norm", sizes.query_scale), norm("k_norm", 1), sizes.eps),
            loader.linear({"o_proj": sizes.hidden}, mixed, Role.PARTIAL, sizes.output_bias),
            len(heads) * size * sizes.output_gate,
        )

    def store(self, x: Tensor, kv: Tensor, layout: Layout) -> tuple[Tensor, Tensor | None]:
        """Write the rows' keys and values. Returns their queries, and their gates if there are any."""
        qkv, gate = self.ops.linear(x, self.qkv), None
        if self.gates:
            gate, qkv = qkv[:, : self.gates], qkv[:, self.gates :]
        return self.ops.rope_store(qkv, self.rotary, kv, layout.batch), gate

    def __call__(self, x: Tensor, kv: Tensor, layout: Layout, first: Tensor | None) -> Tensor:
        query, gate = self.store(x, kv, layout)
        mixed = self.ops.attend(query, kv, layout.slots, layout.batch, layout.shape, first)
        return self.ops.linear(mixed if gate is None else self.ops.gate(mixed, gate), self.output)


def _heads(stored: int, own: range, size: int) -> Cut:
    return Cut(stored * size, slice(own.start * size, own.stop * size))


def _within(heads: range, stride: int, rows: Tensor) -> Tensor:
    return (torch.tensor(heads)[:, None] * stride + rows).flatten()


def _head_order(sizes: Architecture) -> Tensor:
    """The kernels pair a head's two halves, so the values of a head that rotates only in part are put in such pairs.

    Queries and keys get the same order, which leaves their products as they were.
    """
    pairs = len(sizes.rope.frequencies)
    still = sizes.head_size // 2 - pairs
    low, high, still_low, still_high = torch.arange(sizes.head_size).split([pairs, pairs, still, still])
    return torch.cat([low, still_low, high, still_high])
