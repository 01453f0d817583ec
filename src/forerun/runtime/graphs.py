"""The one graph cache, which serves the target and every drafter."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from forerun.ops.contract import Ops

Result = TypeVar("Result")

_MOST_GRAPHS = 512
# The limit for steps with prefill, and for all steps by default. Graphs hold their activations' memory permanently.
_MAX_TOKENS = 512
# Recording takes about as long as a few replays save, so rare work must first come this often among the latest.
_SIGHTINGS, _LATEST = 3, 256


def entry_bucket(count: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, ... Padding entries have no rows, so coarse sizes cost little and save many graphs."""
    step = 1 << max(count.bit_length() - 2, 0)
    return -(-count // step) * step


class GraphSize(NamedTuple):
    request_count: int  # padded by `entry_bucket`
    token_count: int
    has_prefill: bool = False


class Graphs:
    def __init__(self, ops: Ops, max_batch_size: int | None) -> None:
        """Capture every decode step of up to `max_batch_size` requests, or with None, of up to 512 tokens."""
        self._ops, self._max_batch_size = ops, max_batch_size
        self._graphs: OrderedDict[Hashable, tuple[Callable[[], None], Any]] = OrderedDict()
        self._rare: deque[Hashable] = deque(maxlen=_LATEST)

    def __len__(self) -> int:
        return len(self._graphs)

    def ready(self, key: Hashable, size: GraphSize) -> bool:
        """Whether `run` would take its usual time, with nothing to record."""
        return not self._is_capturable(size) or key in self._graphs

    def run(self, key: Hashable, size: GraphSize, work: Callable[[], Result]) -> Result:
        """Do `work`, from a graph if it is small enough. The key must cover every host value that it depends on.

        A replay returns what `work` returned when it was recorded, so that must be host data. Work with prefill
        is recorded only once it recurs.
        """
        if not self._is_capturable(size):
            return work()
        if graph := self._graphs.get(key):
            self._graphs.move_to_end(key)
            graph[0]()
            return graph[1]
        if size.has_prefill:
            self._rare.append(key)
            if self._rare.count(key) < _SIGHTINGS:
                return work()

        if len(self._graphs) == _MOST_GRAPHS:
            self._graphs.popitem(last=False)
        result: Any = None

        def keep_result() -> None:
            nonlocal result
            result = work()

        replay = self._ops.capture(keep_result)
        self._graphs[key] = replay, result
        return result

    def _is_capturable(self, size: GraphSize) -> bool:
        if self._max_batch_size is None:
            return size.token_count <= _MAX_TOKENS
        too_long = size.has_prefill and size.token_count > _MAX_TOKENS
        return size.request_count <= entry_bucket(self._max_batch_size) and not too_long
