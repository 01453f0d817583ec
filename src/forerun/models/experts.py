"""The MLP of a mixture-of-experts layer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from forerun.errors import LaunchError
from forerun.models.architecture import Architecture
from forerun.models.weights import Loader
from forerun.ops.contract import Ops
from forerun.ops.experts import Bank
from forerun.ops.records import Linear, Role


@dataclass(frozen=True)
class Experts:
    ops: Ops
    router: Linear  # a logit for each expert, and then one for the shared expert's gate
    bank: Bank
    shared: tuple[Linear, Linear] | None  # on the first rank only, so that it counts once

    @classmethod
    def load(cls, loader: Loader, sizes: Architecture) -> "Experts":
        mixture, ranks, ops = sizes.mixture, sizes.ranks, loader.ops
        assert mixture is not None
        if ranks.size > mixture.experts:
            raise LaunchError(f"{mixture.experts} experts cannot be split across {ranks.size} ranks.")

        def gate_up(scope: Loader, width: int = mixture.intermediate) -> Linear:
            return scope.linear({"gate_proj": width, "up_proj": width}, sizes.hidden, Role.GATED)

        def down(scope: Loader, width: int = mixture.intermediate, role: Role = Role.PLAIN) -> Linear:
            return scope.linear({"down_proj": sizes.hidden}, width, role)

        # Rounding the router would change which experts run, to save almost nothing.
        logits = {"gate": mixture.experts} | ({"shared_expert_gate": 1} if mixture.shared else {})
        router = replace(loader, format="full").linear(logits, sizes.hidden, Role.PARTIAL)

        held = range(mixture.experts)[ranks.share(mixture.experts)]
        for expert in range(mixture.experts):
            if expert not in held:
                loader.leave(f"experts.{expert}")
        scopes = [loader.under(f"experts.{expert}") for expert in held]
        first, second = (ops.experts.stack(_alike(scopes, load), len(held)) for load in (gate_up, down))
        bank = Bank(first, second, held.start, mixture.experts, mixture.chosen, mixture.renormalise)

        shared = None
        if mixture.shared and ranks.rank == 0:
            scope = loader.under("shared_expert")
            shared = gate_up(scope, mixture.shared), down(scope, mixture.shared, Role.PARTIAL)
        elif mixture.shared:
            loader.leave("shared_expert")
        return cls(ops, router, bank, shared)

    def __call__(self, x: Tensor, request: Tensor | None = None) -> Tensor:
        """This rank's part [1, T, H] of the output. Given `Batch.request`, padding rows run no experts."""
        ops = self.ops
        shared = None if self.shared is None else ops.linear(ops.linear(x, self.shared[0]), self.shared[1])
        return ops.experts.mix(x, ops.linear(x, self.router), self.bank, shared, request)


def _alike(scopes: Sequence[Loader], load: Callable[[Loader], Linear]) -> Iterator[Linear]:
    """Each expert's matrix in turn. One kernel reads them all, so a checkpoint must quantise them in one way."""
    forms = set()
    for scope in scopes:
        matrix = load(scope)
        forms.add(tuple((field.shape, field.dtype) if isinstance(field, Tensor) else field for field in matrix))
        if len(forms) > 1:
            raise LaunchError(f"{scope.prefix[:-1]} is not quantised in the same way as {scopes[0].prefix[:-1]}.")
        yield matrix
