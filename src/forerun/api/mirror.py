"""Every rank has a core of its own. Each call that changes rank 0's is repeated on the others."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from forerun.api.team import Team
from forerun.engine.messages import Job, Update
from forerun.errors import RequestError

if TYPE_CHECKING:
    from forerun.engine.core import Core


class Leader:
    """Stands in for rank 0's core."""

    def __init__(self, core: "Core", team: Team) -> None:
        self._core, self._team = core, team
        self._jobs: list[Job] = []  # sent together, since the jobs of a request share their prompt
        self.ready = core.ready

    @property
    def idle(self) -> bool:
        return self._core.idle

    def stats(self) -> dict[str, Any]:
        return self._core.stats()

    def submit(self, job: Job) -> None:
        self._jobs.append(job)
        self._core.submit(job)

    def abort(self, job_id: int) -> None:
        self._repeat("abort", job_id)

    def step(self) -> list[Update]:
        return self._repeat("step", None)

    def flush(self) -> None:
        self._repeat("flush", None)

    def update_weights(self, tensors: Mapping[str, Any]) -> None:
        self._repeat("update", (None, (tensors, None)))

    def update_weights_from_disk(self, path: str) -> None:
        self._repeat("update", (None, (path, None)))

    def close(self) -> None:
        """A step in flight may be waiting for a lost rank. The end of the process frees everything."""

    def _repeat(self, kind: str, body: Any) -> Any:
        if self._jobs:
            self._team.send(("submit", self._jobs))
            self._jobs = []
        self._team.send((kind, body))
        return _obey(self._core, kind, body)


def follow_leader(core: "Core", team: Team) -> NoReturn:
    while True:
        with contextlib.suppress(RequestError):  # a weight update that all ranks have refused
            _obey(core, *team.receive())


def _obey(core: "Core", kind: str, body: Any) -> Any:
    match kind, body:
        case "step", _:
            return core.step()
        case "submit", jobs:
            for job in jobs:
                core.submit(job)
        case "abort", job_id:
            core.abort(job_id)
        case "flush", _:
            core.flush()
        case "update", (_, (str() as path, _)):
            core.update_weights_from_disk(path)
        case "update", (_, (tensors, _)):
            core.update_weights(tensors)
        case _:
            raise RuntimeError(f"the ranks are out of step: rank 0 sent {kind} {body!r:.80} in place of a command")
