import pytest
import torch

from forerun.ops.quantize import Quantized
from forerun.ops.records import FP8, Role
from tests.ops.scenes import TOLERANCE, error, ints


def problem(outputs, inputs, rows, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype)
    return torch.randn(rows, inputs).to(dtype), weight, torch.randn(outputs).to(dtype)


def expected_product(x, weight, bias, role):
    y = x.double() @ weight.double().T + (0 if bias is None else bias.double())
    if role is Role.GATED:
        gate, up = y.chunk(2, 1)
        return gate * gate.sigmoid() * up
    return y


def summed(y, role):
    return y.sum(0) if role is Role.PARTIAL else y


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize(("outputs", "inputs", "rows", "biased"), [(100, 48, 1, True), (192, 576, 19, False)])
def test_linear(backend, dtype, role, outputs, inputs, rows, biased):
    ops = backend.ops(dtype)
    x, weight, bias = problem(outputs, inputs, rows, dtype)
    bias = bias if biased else None
    y = ops.linear(x.to(ops.device), ops.pack(weight, bias, role, "full"))
    assert y.dtype == (dtype if role in (Role.PLAIN, Role.GATED) else torch.float32)
    assert error(summed(y, role), expected_product(x, weight, bias, role)) < TOLERANCE[dtype]


@pytest.mark.parametrize("role", Role)
@pytest.mark.parametrize(("format", "tolerance"), [("int8", 0.03), ("int4", 0.2), ("fp8", 0.08)])
@pytest.mark.parametrize(("outputs", "inputs"), [(100, 96), (64, 512)])
def test_quantised_linear(backend, role, format, tolerance, outputs, inputs):
    ops = backend.ops(torch.float16 if backend.interpreted else torch.bfloat16)
    x, weight, _ = problem(outputs, inputs, 5, ops.dtype)
    y = ops.linear(x.to(ops.device), ops.pack(weight, None, role, format))
    assert error(summed(y, role), expected_product(x, weight, None, role)) < tolerance


def random_levels(format, outputs, inputs, group):
    """Also the weights that they stand for."""
    half = 8 if format == "int4" else 128
    levels = torch.randint(-half, half, (outputs, inputs)).to(FP8 if format == "fp8" else torch.int8)
    scale = (torch.rand(outputs, -(-inputs // (group or inputs))) / half / 4).bfloat16().float()
    weight = levels.double() * scale[:, torch.arange(inputs) // (group or inputs)]
    return Quantized(levels, scale, group, format), weight


@pytest.mark.parametrize("format", ["fp8", "int8", "int4"])
@pytest.mark.parametrize(
    ("role", "outputs", "inputs", "group"),
    [(Role.GATED, 100, 200, 128), (Role.PARTIAL, 40, 1024, 128), (Role.SCORES, 33, 90, 0), (Role.PLAIN, 70, 96, 32)],
)
def test_given_levels_are_kept(backend, format, role, outputs, inputs, group):
    ops = backend.ops()
    torch.manual_seed(0)
    (given, weight), bias = random_levels(format, outputs, inputs, group), torch.randn(outputs)
    # Rows of different sizes, which lose nothing when rounded to 8 bits of either kind.
    x = torch.randint(-1, 2, (19, inputs)) * torch.rand(19, 1) * 4
    y = ops.linear(x.to(ops.device), ops.pack(given, bias, role, format))
    coarse_sums = format == "fp8" and ops.device.type == "cuda"
    assert error(summed(y, role), expected_product(x, weight, bias, role)) < (5e-3 if coarse_sums else 1e-5)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_fine_rounding_beats_the_plain_rule(backend, format):
    ops, half = backend.ops(), 128 if format == "int8" else 8
    torch.manual_seed(0)
    weight = torch.randn(64, 512)
    weight[3] = 0
    got = ops.linear(torch.eye(512, device=ops.device), ops.pack(weight, None, Role.SCORES, format, fine=True)).T.cpu()
    groups = weight.view(64, -1, 64)
    step = groups.abs().amax(2, keepdim=True).clamp(min=1e-9) / (half - 1)
    assert error(got, weight) < error(((groups / step).round() * step).flatten(1), weight)
    assert not got[3].any()


@pytest.mark.parametrize("role", [Role.GATED, Role.PARTIAL])
@pytest.mark.parametrize("format", ["full", "fp8", "int8", "int4"])
def test_a_product_keeps_its_bits_at_any_row_count(fused, dtype, role, format):
    if fused.interpreted or (format != "full" and dtype != torch.bfloat16):
        pytest.skip("interpreted products are NumPy's; one dtype covers the quantised ones")
    ops = fused.ops(dtype)
    x, weight, bias = problem(256, 1024, 300, dtype)
    x, matrices = x.to(ops.device), [ops.pack(weight, bias, role, format, fine) for fine in (False, True)]
    if format != "full":
        matrices.append(ops.pack(random_levels(format, 256, 1024, 128)[0], bias, role, format))
    for matrix in matrices:
        whole = ops.linear(x, matrix)
        for rows in 1, 2, 3, 7, 16, 21, 33, 70, 130:
            assert torch.equal(ops.linear(x[-rows:].clone(), matrix), whole[..., -rows:, :])


@pytest.mark.parametrize("role", [Role.PLAIN, Role.GATED])
def test_unpack(backend, dtype, role):
    ops = backend.ops(dtype)
    _, weight, bias = problem(100, 48, 1, dtype)
    got_weight, got_bias = ops.unpack(ops.pack(weight, bias, role, "full"))
    assert torch.equal(got_weight.cpu(), weight)
    assert torch.equal(got_bias.cpu(), bias.float())


def test_embed(backend, dtype):
    ops = backend.ops(dtype)
    _, weight, _ = problem(100, 48, 1, dtype)
    tokens = ints([0, 99, 31, 32, 31])
    rows = ops.embed(ops.pack(weight, None, Role.SCORES, "full"), tokens.to(ops.device))
    assert torch.equal(rows.cpu(), weight[tokens].float())


@pytest.mark.parametrize("group", [0, 64])
def test_embed_from_levels(backend, group):
    ops, tokens = backend.ops(), ints([0, 99, 31, 32, 31])
    torch.manual_seed(0)
    given, weight = random_levels("int8", 100, 200, group)
    rows = ops.embed(ops.pack(given, None, Role.SCORES, "int8"), tokens.to(ops.device))
    assert torch.equal(rows.cpu(), weight[tokens].float())


@pytest.mark.parametrize("parts", [0, 1, 3])
def test_add_norm(backend, dtype, parts):
    ops = backend.ops(dtype)
    torch.manual_seed(0)
    residual, deltas, weight = torch.randn(5, 72), torch.randn(parts, 5, 72), torch.randn(72)
    given = residual.to(ops.device, copy=True)
    total, normed = ops.add_norm(given, deltas.to(ops.device) if parts else None, weight.to(ops.device), 0.1)
    expected = residual.double() + deltas.double().sum(0)
    assert error(total, expected) < 1e-6
    assert error(normed, torch.nn.functional.rms_norm(expected, (72,), weight.double(), 0.1)) < TOLERANCE[dtype]
    assert normed.dtype == dtype
    assert torch.equal(given.cpu(), residual)


def test_a_replay_sees_new_inputs(backend):
    ops = backend.ops()
    x, weight, _ = problem(64, 64, 3, torch.float32)
    matrix = ops.pack(weight, None, Role.PLAIN, "full")
    state = x.to(ops.device, copy=True)
    replay = ops.capture(lambda: state.copy_(ops.linear(ops.linear(state, matrix).tanh() + 1, matrix)))
    replay()
    replay()
    for _ in range(3):
        x = ((x @ weight.T).tanh() + 1) @ weight.T
    assert error(state, x) < 1e-5
