import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from forerun.ops.cpu.backend import CpuOps
from forerun.ops.records import Role
from tests.ops.scenes import CPU


class Stack:
    """A few products in a row, on a back end of their own."""

    def __init__(self, rows=5, size=96):
        generator = torch.Generator().manual_seed(0)
        self.ops = CpuOps(CPU, torch.float32)
        weight = torch.randn(size, size, generator=generator) * size**-0.5
        self.matrix = self.ops.pack(weight, None, Role.PLAIN, "full")
        self.x = torch.randn(rows, size, generator=generator)
        self.out = torch.zeros(rows, size)

    def forward(self, layers=6):
        x = self.x
        for _ in range(layers):
            x = self.ops.linear(x, self.matrix)
        return x

    def capture(self, layers=6):
        return self.ops.capture(lambda: self.out.copy_(self.forward(layers)))


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def glue(x):
    """Views, copies that look like views, constants, changes in place, and several results at once."""
    counter = torch.tensor([1.0, 2.0])
    counter += x[0, :2]
    total = torch.zeros(len(x), 2)
    total += counter
    values, order = x.T.reshape(len(x), -1).sort(1)
    picked = x[order[:, 0] % len(x)].to(torch.float64).float().contiguous()
    picked[:, 1] = 3
    low, high = values.chunk(2, 1)
    flipped = (x.T + 1).T.contiguous().unsqueeze_(0)[0]
    return torch.cat([high, low], 1) + torch.where(picked > 0, picked, 0.5) + total.sum(1, keepdim=True) + flipped


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_pytorch_calls_replay_between_kernels(mode):
    stack = Stack()

    def compute():
        return stack.ops.linear(glue(stack.forward(1)), stack.matrix)

    with mode():
        replay = stack.ops.capture(lambda: stack.out.copy_(compute()))
    for _ in range(3):
        stack.x.normal_()
        replay()
        assert torch.equal(stack.out, compute())


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("read", [lambda x: x[0, 0].item(), lambda x: bool(x[0, 0]), lambda x: x[x > 0], torch.nonzero])
def test_a_host_read_cannot_be_captured(mode, read):
    stack = Stack()
    with mode(), pytest.raises(RuntimeError, match="cannot be captured"):
        stack.ops.capture(lambda: read(stack.forward()))
    stack.capture()()
    assert torch.equal(stack.out, stack.forward())


def test_graphs_share_a_few_blocks():
    stack, addresses = Stack(), set()

    def work():
        x = stack.x
        for _ in range(40):
            x = stack.ops.linear(x, stack.matrix)
            addresses.add(x.data_ptr())

    replays = [stack.ops.capture(work) for _ in range(3)]
    assert len(addresses) == 2 < len(replays)


def test_a_replay_leaves_eager_results_alone():
    stack = Stack()
    replay = stack.capture()
    held = [stack.forward(layers) for layers in (1, 2, 3)]
    copies = [result.clone() for result in held]
    stack.x.normal_()
    replay()
    assert all(map(torch.equal, held, copies))


def test_a_graph_keeps_its_inputs_alive_and_no_longer():
    stack = Stack()
    replay, x = stack.capture(), weakref.ref(stack.x)
    stack.x = None
    gc.collect()
    assert x() is not None
    del replay
    gc.collect()
    assert x() is None


@pytest.mark.parametrize("count", [1, 3, 16])
def test_any_number_of_threads_gives_the_same_bits(threads, count):
    stack = Stack(rows=150)
    expected = stack.forward()
    replay = stack.capture()
    threads(count)
    for _ in range(20):
        stack.out.zero_()
        replay()
        assert torch.equal(stack.out, expected)


def test_two_back_ends_run_side_by_side():
    def serve(rows):
        stack = Stack(rows)
        for _ in range(20):
            replay = stack.capture()
            stack.x.normal_()
            replay()
            assert torch.equal(stack.out, stack.forward())

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(serve, [3, 40]))
