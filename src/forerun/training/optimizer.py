"""Muon for the matrices of layers, and Adam for the rest.

`torch.optim.Muon` multiplies in bf16 on any device, which a CPU without such instructions only emulates.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_MOMENTUM, _SQUARES = 0.9, 0.99
_DECAY = 0.1
_CLIP = 1.0
_ROUNDS = 4
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ADAM_SIZE = 0.2  # the RMS of Adam's usual step, which Muon's is scaled to so that they share a learning rate


class Optimizer:
    def __init__(self, parameters: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._parameters, self._dtype = parameters, dtype
        self.state = {f"mean.{name}": torch.zeros_like(weight) for name, weight in parameters.items()}
        self.state |= {
            f"square.{name}": torch.zeros_like(weight)
            for name, weight in parameters.items()
            if weight.dim() == 1 or "_head." in name
        }

    @torch.no_grad()
    def step(self, rate: float, number: int) -> bool:
        """Steps count from 1. Changes nothing, and returns False, if a gradient is not finite."""
        gradients = [weight.grad for weight in self._parameters.values() if weight.grad is not None]
        norm = float(torch.nn.utils.get_total_norm(gradients))
        if not norm < torch.inf:
            return False
        for (name, weight), gradient in zip(self._parameters.items(), gradients, strict=True):
            if norm > _CLIP:
                gradient *= _CLIP / norm
            mean = self.state[f"mean.{name}"].lerp_(gradient, 1 - _MOMENTUM)
            if (square := self.state.get(f"square.{name}")) is not None:
                square.mul_(_SQUARES).addcmul_(gradient, gradient, value=1 - _SQUARES)
                unbiased = (1 - _SQUARES**number) ** 0.5 / (1 - _MOMENTUM**number)
                weight.addcdiv_(mean, torch.sqrt(square.add(1e-20), out=gradient), value=-rate * unbiased)
            else:
                direction = _orthogonal(gradient.lerp_(mean, _MOMENTUM).to(self._dtype))
                weight.mul_(1 - rate * _DECAY).add_(direction, alpha=-rate * _ADAM_SIZE * max(weight.shape) ** 0.5)
        return True


def _orthogonal(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near one."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
