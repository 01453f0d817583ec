"""The draft that is being trained. The served networks are built from its weights, anew in every step."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from forerun.models.architecture import Architecture
from forerun.models.checkpoint import Checkpoint
from forerun.models.drafts.config import DraftConfig
from forerun.models.drafts.source import DraftSource, Head
from forerun.models.weights import Loader
from forerun.ops.records import Linear, Role
from forerun.training.ops import TrainingOps
from forerun.training.target import Target

_OUTPUTS = ("o_proj.weight", "markov_w2.weight", "confidence_head.proj.weight")
_FINAL_NORM = 0.25


class Student:
    """It serves as the networks' `Weights`, and makes each weight in fp32 when it is first taken."""

    def __init__(
        self,
        target: Target,
        ops: TrainingOps,
        config: dict[str, Any],
        shared: tuple[Tensor, Tensor],
        final: Tensor,
        seed: int,
    ) -> None:
        """`shared` is the target's embedding and head, and `final` the usual size of what that head reads."""
        self.target, self.ops, self.config, self._final = target, ops, config, final
        self.embedding, self.head = shared
        self.parameters: dict[str, Tensor] = {}
        self._seed = seed

    def source(self, tokens: Tensor, depth: int) -> DraftSource:
        """For a network whose head gives only these tokens, and whose rows go `depth` past a text."""
        files = self.target.files
        settings = replace(files.settings, speculative_draft_window_size=None)
        return _Source(settings, self.target.decoder, files.checkpoint, files.max_length + depth + 1, self, tokens)

    def has(self, name: str, usually: bool = False) -> bool:
        return name == "midlayer.hidden_norm.weight"

    def take(self, name: str, *shape: int, rows: slice | None = None) -> Tensor:
        if name not in self.parameters:
            self.parameters[name] = self._initial(name, shape).requires_grad_()
        return self.parameters[name]

    def leave(self, module: str) -> None:
        pass

    def check_all_taken(self, but: Iterable[str] = (), under: str = "") -> None:
        pass

    def _initial(self, name: str, shape: tuple[int, ...]) -> Tensor:
        device = self.ops.device
        if name == "norm.weight":
            return self._final * _FINAL_NORM
        if len(shape) == 1 or name.endswith(_OUTPUTS):
            return torch.full(shape, float(len(shape) == 1 and name.endswith("weight")), device=device)
        generator = torch.Generator(device).manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        if name.endswith("markov_w1.weight"):
            # Tokens that the data lacks then act like their neighbours.
            mixed = self.embedding.float() @ torch.randn(len(self._final), shape[1], generator=generator, device=device)
            return (mixed - mixed.mean(0)) / mixed.std(0).mean()
        return (
            torch.randn(shape, generator=generator, device=device)
            * shape[1] ** -0.5
            * (1 if name.endswith(("gate_proj.weight", "up_proj.weight")) else 0.5)
        )


@dataclass(frozen=True)
class _Source(DraftSource):
    student: Student
    tokens: Tensor

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint("in training", Path(__file__), None, None)  # a folder without files

    @cached_property
    def config(self) -> DraftConfig:
        return DraftConfig.parse("in training", self.student.config, {})

    @cached_property
    def loader(self) -> Loader:
        return Loader(self.student.ops, self.student)

    def embedding(self, sizes: Architecture, own: bool = False) -> Linear:
        return self.student.ops.pack(self.student.embedding, None, Role.SCORES, "full")

    def head(self, sizes: Architecture, own: bool = False) -> Head:
        matrix = self.student.ops.pack(self.student.head[self.tokens], None, Role.SCORES, "full")
        return Head(matrix, self.tokens, sizes.vocabulary, self.tokens)
