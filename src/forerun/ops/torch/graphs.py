"""Recording work on an accelerator, for replay without the host."""

from collections.abc import Callable

import torch


class DeviceGraphs:
    """Graphs that share one memory pool, which is safe because no tensor outlives the graph that made it."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._new_graph = getattr(self._module, f"{device.type.upper()}Graph")  # CUDAGraph or NPUGraph
        self._stream = self._module.Stream(device)
        self._pool = self._module.graph_pool_handle()
        self._latest: object = None  # PyTorch retires a pool with its last graph

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record `work` without doing it. It must have run before, so that its kernels are loaded."""
        graph = self._new_graph()
        # Not the module's `graph`, which would wait for the device and empty the allocator in mid-service.
        with self._module.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        self._latest = graph
        return graph.replay
