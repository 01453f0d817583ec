from types import SimpleNamespace

import pytest

from forerun.runtime.graphs import Graphs, GraphSize
from tests.engine.driving import PINNED_TREE, job, together

SMALL = GraphSize(1, 1)


def make_graphs(max_batch_size=None):
    """A cache, a way to run a key through it, and the keys that it has recorded."""
    recorded = []

    def run(key, size=SMALL):
        ops.capture = lambda work: (work(), recorded.append(key), lambda: None)[2]
        assert graphs.run(key, size, lambda: key) == key

    ops = SimpleNamespace()
    graphs = Graphs(ops, max_batch_size)
    return graphs, run, recorded


@pytest.mark.parametrize(
    ("max_batch_size", "expected"),
    [(None, [(2, 512, False), (4, 4, False), (2, 512, True)]), (2, [(2, 512, False), (2, 513, False), (2, 512, True)])],
)
def test_only_steps_within_the_limit_are_captured(max_batch_size, expected):
    _, run, recorded = make_graphs(max_batch_size)
    for size in (2, 512, False), (2, 513, False), (4, 4, False), (2, 512, True), (2, 513, True):
        for _ in range(4):
            run(size, GraphSize(*size))
    assert recorded == expected


def test_cuda_graph_max_bs_counts_requests_and_not_draft_tokens(launch):
    core = launch(cuda_graph_max_bs=2, **PINNED_TREE)
    together(core, [job(i, [1, 2], 20) for i in range(3)])
    together(core, [job(i, [1, 2], 20) for i in range(2)])
    shapes = [key[0] for key in core.launcher.graphs._graphs if hasattr(key[0], "samples")]
    assert max((shape.trees, shape.rows) for shape in shapes if not shape.chunks) == (2, 16)


def test_rare_work_is_recorded_when_it_recurs_and_evicts_nothing_until_then():
    graphs, run, recorded = make_graphs()
    run("decode")
    for key in [*range(1000)] * 3:
        run(key, GraphSize(1, 1, has_prefill=True))
    assert recorded == ["decode"]
    assert graphs.ready("decode", SMALL)
    for _ in range(5):
        run("chunk", GraphSize(1, 1, has_prefill=True))
    assert recorded == ["decode", "chunk"]


def test_the_graphs_unused_for_longest_make_room():
    graphs, run, recorded = make_graphs()
    for key in range(1000):
        run(key)
        run("busy")
    assert (len(graphs), recorded.count("busy")) == (512, 1)
    assert (graphs.ready(0, SMALL), graphs.ready(999, SMALL)) == (False, True)
