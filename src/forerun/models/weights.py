"""Named tensors from files or from a random generator, and their packing for a back end."""

import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from forerun.errors import LaunchError
from forerun.models.checkpoint import Checkpoint
from forerun.models.fused_experts import split_fused
from forerun.models.published import Reader, read_scheme
from forerun.models.safetensors_file import StoredTensor, read_header
from forerun.models.snapshot import FileSnapshot
from forerun.ops.contract import Ops
from forerun.ops.quantize import BITS, SMALLEST_GROUP, Matrix, Quantized, stack, widen
from forerun.ops.records import Linear, Role, WeightFormat

Made = TypeVar("Made", Linear, Tensor)

# Of a multimodal checkpoint, only the text model is served.
_VISION = ("visual.", "vision_tower.", "multi_modal_projector.")
_MAX_TENSORS = 1 << 20  # counting each expert of a fused tensor


class Weights(Protocol):
    def has(self, name: str, usually: bool = False) -> bool:
        """Whether an optional tensor is there. Random weights have those that a checkpoint `usually` has."""

    def take(self, name: str, *shape: int, rows: slice | None = None) -> Matrix:
        """With `rows`, the other rows of the result may be uninitialised."""

    def leave(self, module: str) -> None:
        """Note that a module's tensors are another rank's to take."""

    def check_all_taken(self, but: Iterable[str] = (), under: str = "") -> None:
        """Refuse tensors `under` a prefix that nothing took, except those whose names contain one of `but`."""


def short_name(name: str) -> str:
    """A tensor's name without the wrappers of a causal or a multimodal model."""
    return name.removeprefix("model.").removeprefix("language_model.").removeprefix("model.")


def is_within(name: str, modules: Container[str]) -> bool:
    return any(name[:end] in modules for end, letter in enumerate(name) if letter == ".")


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._owner, self._snapshot = checkpoint.name, checkpoint.snapshot
        has_config = checkpoint.has_file("config.json")
        scheme = read_scheme(checkpoint.read_json("config.json"), checkpoint.name) if has_config else None
        readers: dict[str, Reader] = {}
        self._paths: dict[str, Path] = {}
        for path in checkpoint.weight_files():
            for stored_name, reader in _list_tensors(path, self._snapshot):
                if not (name := short_name(stored_name)).startswith(_VISION):
                    readers[name], self._paths[name] = reader, path
                if len(readers) > _MAX_TENSORS:
                    raise LaunchError(f"{path} exceeds the limit of {_MAX_TENSORS} tensors in a checkpoint.")
        self._readers: Mapping[str, Callable[[], Matrix]] = scheme.fold(readers) if scheme else readers
        self._taken: set[str] = set()
        self._left: set[str] = set()

    def has(self, name: str, usually: bool = False) -> bool:
        return name in self._readers

    def take(self, name: str, *shape: int, rows: slice | None = None) -> Matrix:
        if name not in self._readers:
            raise LaunchError(f"{self._owner} lacks the tensor {name}.")
        reader, source = self._readers[name], self._paths.get(name, self._owner)
        if isinstance(reader, StoredTensor):
            _check_shape(name, source, reader.shape, shape)
            tensor: Matrix = reader(rows)
        else:
            tensor = reader()
            _check_shape(name, source, tensor.shape, shape)
        if isinstance(tensor, Tensor) and name.endswith(".weight") and tensor.itemsize == 1:
            raise LaunchError(f"{name} in {source} is {tensor.dtype}, which needs scales and a quantization_config.")
        if isinstance(tensor, Tensor) and name.endswith((".weight", ".bias")) and not tensor.is_floating_point():
            raise LaunchError(f"{name} in {source} is {tensor.dtype}, but a floating-point dtype is required.")
        self._taken.add(name)
        return tensor

    def leave(self, module: str) -> None:
        self._left.add(module)

    def check_all_taken(self, but: Iterable[str] = (), under: str = "") -> None:
        self._snapshot.check_unchanged()  # a load ends here
        spare = (*but, "rotary_emb.inv_freq")
        untaken = (name for name in self._readers.keys() - self._taken if name.startswith(under))
        untaken = (name for name in untaken if not is_within(name, self._left))
        unknown = sorted(name for name in untaken if not any(part in name for part in spare))
        if unknown:
            more = f" and {len(unknown) - 3} more" if len(unknown) > 3 else ""
            raise LaunchError(
                f"{self._owner} has tensors that its config has no use for: {', '.join(unknown[:3])}{more}."
            )


def _check_shape(name: str, source: Path | str, actual: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if actual != expected:
        raise LaunchError(f"{name} in {source} is {list(actual)}, but {list(expected)} is needed.")


def _list_tensors(file: Path, snapshot: FileSnapshot) -> Iterator[tuple[str, Reader]]:
    if file.suffix == ".safetensors":
        for name, tensor in read_header(snapshot, file).items():
            yield from ((part, tensor.select(index)) for part, index in split_fused(name, tensor.shape).items())
        return
    stored = load_torch_file(file, snapshot)
    if not isinstance(stored, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in stored.items()):
        raise LaunchError(f"{file} must hold tensors by name, and nothing else.")
    yield from ((name, tensor.detach) for name, tensor in unfused(stored).items())


def unfused(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors, with one for each expert in place of any that holds them all."""
    return {
        part: tensor[index]
        for name, tensor in tensors.items()
        for part, index in split_fused(name, tensor.shape).items()
    }


def load_torch_file(file: Path, snapshot: FileSnapshot) -> Any:
    """Tensors and plain containers only: the file runs no code."""
    with snapshot.open_file(file) as opened:
        try:
            return torch.load(opened, map_location="cpu", weights_only=True, mmap=False)
        except Exception as error:  # unpickling a damaged file can raise any built-in error
            reason = str(error).partition("\n")[0]
            message = f"Cannot read {file} as plain tensors ({type(error).__name__}). {reason}"
            raise LaunchError(message.strip()) from error


class RandomWeights:
    """A tensor's values depend on its name alone, so a second load gives the same model."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype

    def has(self, name: str, usually: bool = False) -> bool:
        return usually

    def take(self, name: str, *shape: int, rows: slice | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        if len(shape) == 1:
            return tensor.fill_(name.endswith("weight"))  # norms are one; biases and id offsets are zero
        bound = (3 / shape[-1]) ** 0.5
        return tensor.uniform_(
            -bound, bound, generator=torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        )

    def leave(self, module: str) -> None:
        pass

    def check_all_taken(self, but: Iterable[str] = (), under: str = "") -> None:
        pass


def open_weights(checkpoint: Checkpoint, load_format: str, ops: Ops) -> Weights:
    return RandomWeights(ops.device, ops.dtype) if load_format == "dummy" else StoredWeights(checkpoint)


class Cut(NamedTuple):
    """Some of a stored matrix's rows or columns, such as one rank's share."""

    stored: int
    kept: slice | Tensor  # only rows may be a tensor of indices


def _cut(size: int | Cut) -> Cut:
    return size if isinstance(size, Cut) else Cut(size, slice(None))


def form_of(tensor: Matrix) -> str:
    """How a tensor is stored, in words. Tensors of one shape and form are packed alike."""
    if isinstance(tensor, Tensor):
        return "floating-point"
    return f"{tensor.format} in groups of {tensor.group}" if tensor.group else tensor.format


class Loaded(NamedTuple):
    """Something made from a checkpoint's tensors, and how to make it again from new ones."""

    shapes: dict[str, tuple[int, ...]]
    forms: dict[str, str]
    cuts: dict[str, tuple[slice | Tensor, ...]]  # of a product: the part of each tensor that it holds, in order
    build: Callable[[Mapping[str, Matrix]], Linear | Tensor]
    result: Linear | Tensor


@dataclass(frozen=True)
class Ledger:
    """What a model did with its checkpoint."""

    made: list[Loaded] = field(default_factory=list)
    left: set[str] = field(default_factory=set)  # modules that other ranks hold


@dataclass(frozen=True)
class Loader:
    """Takes tensors under a prefix, and hands them to a back end."""

    ops: Ops
    weights: Weights
    format: WeightFormat = "full"
    rounds: bool = True  # if not, any format but "full" leaves each matrix as it is stored
    fine: bool = False  # round as a target needs
    prefix: str = ""
    loaded: Ledger = field(default_factory=Ledger)  # shared with the loaders derived from this one

    def under(self, prefix: str) -> "Loader":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def for_head(self) -> "Loader":
        """For a target's head, where errors go straight into the logits. It can serve as a tied embedding too.

        Beside layers that are coarser than int8, rounding it finely would gain nothing.
        """
        return self if self.format == "full" else replace(self, format="int8", fine=self.format == "int8")

    def leave(self, name: str) -> None:
        """The module is another rank's."""
        self.weights.leave(self.prefix + name)
        self.loaded.left.add(self.prefix + name)

    def tensor(self, name: str, *shape: int, made: Callable[[Tensor], Tensor] = torch.clone) -> Tensor:
        """What is `made` of a small tensor, which it is given in fp32."""
        name = self.prefix + name

        def build(tensors: Mapping[str, Matrix]) -> Tensor:
            return made(widen(tensors[name], torch.float32).to(self.ops.device, copy=True)).contiguous()

        return self._load({name: shape}, {}, build)

    def norm(self, name: str, size: int) -> Tensor:
        return self.tensor(f"{name}.weight", size)

    def linear(self, outputs: Mapping[str, int | Cut], inputs: int | Cut, role: Role, bias: bool = False) -> Linear:
        """One product from the named matrices, stacked in order. Of a cut of its inputs, only the first has a bias."""
        rows, columns = {f"{self.prefix}{name}": _cut(size) for name, size in outputs.items()}, _cut(inputs)
        matrices = {f"{name}.weight": (cut.stored, columns.stored) for name, cut in rows.items()}
        biases = {f"{name}.bias": (cut.stored,) for name, cut in rows.items() if bias}
        kept = columns.kept
        assert isinstance(kept, slice)
        cuts: dict[str, tuple[slice | Tensor, ...]] = {f"{name}.weight": (cut.kept, kept) for name, cut in rows.items()}
        if bias and not kept.start:
            cuts |= {f"{name}.bias": (cut.kept,) for name, cut in rows.items()}

        def build(tensors: Mapping[str, Matrix]) -> Linear:
            def stacked(suffix: str) -> Matrix:
                return stack([tensors[f"{name}.{suffix}"][cut.kept] for name, cut in rows.items()], self.ops.dtype)

            weight = stacked("weight")
            weight = weight[:, kept] if isinstance(weight, Tensor) else weight.columns(kept)
            return self._pack(weight, widen(stacked("bias"), torch.float32) if bias and not kept.start else None, role)

        return self._load({**matrices, **biases}, cuts, build)

    def scores(self, name: str, stored: int, hidden: int, rows: int | Tensor) -> Linear:
        """An embedding or a head: the listed `rows` of it, or cut or padded with zeros to that many."""
        name = f"{self.prefix}{name}.weight"

        def build(tensors: Mapping[str, Matrix]) -> Linear:
            weight = tensors[name]
            if isinstance(rows, Tensor):
                weight = weight[rows.cpu()]
            elif rows != stored:
                weight = torch.nn.functional.pad(widen(weight, self.ops.dtype), (0, 0, 0, rows - stored))
            return self._pack(weight, None, Role.SCORES)

        return self._load({name: (stored, hidden)}, {}, build)

    def _pack(self, weight: Matrix, bias: Tensor | None, role: Role) -> Linear:
        format = self.format
        if isinstance(weight, Quantized) and weight.group % SMALLEST_GROUP:  # a rank's cut has split its groups
            weight = widen(weight, self.ops.dtype)
        stored = weight.format if isinstance(weight, Quantized) else "full"
        if format != "full" and (not self.rounds or BITS[stored] < BITS[format]):
            format = stored
        return self.ops.pack(weight, bias, role, format, self.fine)

    def _load(
        self,
        shapes: dict[str, tuple[int, ...]],
        cuts: dict[str, tuple[slice | Tensor, ...]],
        build: Callable[[Mapping[str, Matrix]], Made],
    ) -> Made:
        rows = {name: cut[0] for name, cut in cuts.items() if isinstance(cut[0], slice)}
        tensors = {name: self.weights.take(name, *shape, rows=rows.get(name)) for name, shape in shapes.items()}
        result = build(tensors)
        self.loaded.made.append(
            Loaded(shapes, {name: form_of(it) for name, it in tensors.items()}, cuts, build, result)
        )
        return result
