"""What a draft is loaded from: its own files, and the embedding and head that it may borrow from the target."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.config.settings import Settings
from forerun.errors import LaunchError
from forerun.models.architecture import Architecture
from forerun.models.checkpoint import Checkpoint
from forerun.models.decoder import Decoder, head_name
from forerun.models.drafts.config import DraftConfig
from forerun.models.snapshot import FileSnapshot
from forerun.models.weights import Loader, load_torch_file, open_weights
from forerun.ops.quantize import BITS
from forerun.ops.records import Linear

# Sizes of one vocabulary differ by padding and by added special tokens, which come to less than this.
_MOST_PADDING = 1024


class Head(NamedTuple):
    matrix: Linear
    tokens: Tensor | None  # [outputs] int32: the token of each output, where that is not its index
    stored: int  # the rows that the checkpoint has in its head, and in whatever is added to the logits
    rows: int | Tensor  # which of those are used


@dataclass(frozen=True)
class DraftSource:
    settings: Settings
    target: Decoder
    target_checkpoint: Checkpoint
    positions: int

    @cached_property
    def checkpoint(self) -> Checkpoint:
        path = self.settings.speculative_draft_model_path
        assert path is not None
        return Checkpoint.find(path, self.settings.speculative_draft_model_revision, self.settings.download_dir)

    @cached_property
    def config(self) -> DraftConfig:
        return DraftConfig.read(self.checkpoint, self.settings.speculative_draft_override_args)

    @cached_property
    def loader(self) -> Loader:
        """Of the draft's files, at the draft's precision."""
        return self._open(self.checkpoint, self.settings.speculative_draft_load_format)

    @cached_property
    def target_loader(self) -> Loader:
        """Of the target's files, at the draft's precision."""
        return self._open(self.target_checkpoint, self.settings.load_format)

    @cached_property
    def token_map(self) -> Tensor | None:
        """The tokens that the user lets a draft with a full vocabulary guess."""
        name = self.settings.speculative_token_map
        if name is None:
            return None
        file = Path(name).expanduser()
        if not file.exists():
            file = Checkpoint.fetch_file(name, self.settings.download_dir)
        try:
            tokens = torch.as_tensor(load_torch_file(file, FileSnapshot()))
        except (TypeError, ValueError, RuntimeError) as error:
            raise LaunchError(f"The token map {name} must hold a list of token ids: {error}") from error
        return self._checked(tokens, f"The token map {name}").unique()

    def windowed(self, sizes: Architecture) -> Architecture:
        limit = self.settings.speculative_draft_window_size
        if limit is None:
            return sizes
        return replace(sizes, windows=tuple(min(window or limit, limit) for window in sizes.windows))

    def check_vocabulary(self, sizes: Architecture) -> None:
        draft, target, ours = self.checkpoint, self.target_checkpoint, self.target.sizes.vocabulary
        if abs(sizes.vocabulary - ours) > _MOST_PADDING:
            raise LaunchError(
                f"The draft {draft.name} has a vocabulary of {sizes.vocabulary} tokens and the target one of {ours}. "
                "They must share a tokenizer."
            )
        if all((checkpoint.folder / "tokenizer.json").exists() for checkpoint in (draft, target)):
            first, second = (it.read_json("tokenizer.json").get("model", {}).get("vocab") for it in (draft, target))
            if first != second:
                raise LaunchError(f"The draft {draft.name} and the target {target.name} have different tokenizers.")

    def embedding(self, sizes: Architecture, own: bool = False) -> Linear:
        """A stored one wins. It is fitted to the target's vocabulary, whose every token it may be given."""
        if not own and sizes.hidden == self.target.sizes.hidden and not self.loader.weights.has("embed_tokens.weight"):
            return self.target.embedding
        exact = replace(self.loader, format="full")
        return exact.scores("embed_tokens", sizes.vocabulary, sizes.hidden, self.target.sizes.vocabulary)

    def head(self, sizes: Architecture, own: bool = False) -> Head:
        """The draft's own head if it has one, else the target's; over the draft's vocabulary if it has one."""
        weights, target = self.loader.weights, self.target.sizes
        size = self.config.get("draft_vocab_size", sizes.vocabulary)
        own = own or sizes.hidden != target.hidden or weights.has("lm_head.weight")
        if size < sizes.vocabulary or weights.has("d2t"):
            tokens = self._reduced_vocabulary(size)
        elif own:
            return self.full_head(self.loader, "lm_head", size, sizes.hidden)
        elif self.token_map is None:
            return self.target_head()._replace(stored=size)
        else:
            tokens = torch.arange(min(size, target.vocabulary))
        rows = self._allowed(tokens)
        if own:
            matrix = self.loader.scores("lm_head", size, sizes.hidden, rows)
        else:
            name = head_name(self.target_loader.weights, target)
            matrix = self.target_loader.scores(name, target.vocabulary, sizes.hidden, tokens[rows])
        return Head(matrix, self._on_device(tokens[rows]), size, rows)

    def target_head(self) -> Head:
        sizes, loader = self.target.sizes, self.target_loader
        if BITS[self.target.head.format] <= BITS[loader.format] and self.token_map is None:
            return Head(self.target.head, None, sizes.vocabulary, sizes.vocabulary)
        return self.full_head(loader, head_name(loader.weights, sizes), sizes.vocabulary, sizes.hidden)

    def full_head(self, loader: Loader, name: str, stored: int, hidden: int) -> Head:
        """Cut to the token map, or else to the tokens that the target has too."""
        if self.token_map is None:
            rows = min(stored, self.target.sizes.vocabulary)
            return Head(loader.scores(name, stored, hidden, rows), None, stored, rows)
        tokens = self._allowed(torch.arange(stored))
        return Head(loader.scores(name, stored, hidden, tokens), self._on_device(tokens), stored, tokens)

    def _reduced_vocabulary(self, size: int) -> Tensor:
        """The token of each output: its index plus its `d2t`."""
        if self.settings.speculative_draft_load_format == "dummy":
            return torch.arange(size)
        offsets = self.loader.weights.take("d2t", size)
        assert isinstance(offsets, Tensor)
        tokens = torch.arange(size) + offsets
        return self._checked(tokens, f"d2t in {self.checkpoint.name}")

    def _allowed(self, tokens: Tensor) -> Tensor:
        """The indices of those that the token map lets through."""
        if self.token_map is None:
            return torch.arange(len(tokens))
        rows = torch.isin(tokens, self.token_map).nonzero()[:, 0]
        if not len(rows):
            raise LaunchError(f"The token map {self.settings.speculative_token_map} has none of the draft's tokens.")
        return rows

    def _open(self, checkpoint: Checkpoint, load_format: str) -> Loader:
        quantization, ops = self.settings.speculative_draft_model_quantization, self.target.ops
        return Loader(
            ops, open_weights(checkpoint, load_format, ops), "full" if quantization == "unquant" else quantization
        )

    def _checked(self, tokens: Tensor, what: str) -> Tensor:
        vocabulary = self.target.sizes.vocabulary
        if tokens.dim() != 1 or not len(tokens) or tokens.is_floating_point() or tokens.dtype == torch.bool:
            raise LaunchError(f"{what} must be a list of token ids.")
        if tokens.min() < 0 or tokens.max() >= vocabulary:
            raise LaunchError(f"{what} names tokens outside the target's vocabulary of {vocabulary}.")
        return tokens.long()

    def _on_device(self, tokens: Tensor) -> Tensor:
        return tokens.to(self.target.ops.device, torch.int32)
