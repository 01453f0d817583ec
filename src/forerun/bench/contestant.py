"""What the benchmark asks of anything that it times."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from forerun.bench.figures import Trace
from forerun.bench.workload import Wave


@dataclass(frozen=True)
class Profile:
    """What a contestant says of itself."""

    device: str | None = None
    weight_bytes: int | None = None
    drafters: tuple[str, ...] = ()
    simulated_length: float | None = None
    peak_bytes: int | None = None

    @classmethod
    def from_server_info(cls, info: Mapping[str, Any]) -> "Profile":
        """SGLang's reply has only some of these."""
        return cls(
            info.get("device"),
            info.get("weight_bytes"),
            tuple(info.get("speculative_drafters", ())),
            info.get("speculative_simulate_acc_len"),
        )


class Contestant(Protocol):
    def run(self, wave: Wave) -> list[Trace]: ...

    def flush(self) -> bool:
        """Forget every prompt and answer. False if there is no way to."""

    def profile(self) -> Profile: ...


@dataclass(frozen=True)
class Entry:
    """A contestant that has not started."""

    name: str
    description: str  # its flags or address
    start: Callable[[float | None], AbstractContextManager[Contestant]]  # given the length to simulate
    simulates: bool = False
    restartable: bool = True
    rival: str | None = None  # an entry that does the same job, to compare with besides the first
