import itertools
import json
import random
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import Qwen3_5MoeTextConfig, Qwen3MoeConfig
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from forerun.errors import LaunchError
from forerun.models.architecture import Mixture
from forerun.models.checkpoint import Checkpoint
from forerun.models.experts import Experts
from forerun.models.families import read_architecture
from forerun.models.update import WeightUpdater
from forerun.models.weights import Ledger, Loader, StoredWeights
from forerun.ops.records import FP8, Role
from forerun.ops.torch.backend import TorchOps
from forerun.runtime.ranks import Ranks
from tests.ops.scenes import CPU, TOLERANCE, error, ints

HIDDEN = 40
PLAIN = Mixture(experts=6, chosen=2, intermediate=12, renormalise=False, shared=0)
SHARED = Mixture(experts=5, chosen=3, intermediate=16, renormalise=True, shared=24)


def block_of(mixture, seed=0):
    """transformers' block, with weights that every dtype holds exactly."""
    sizes = {
        "hidden_size": HIDDEN,
        "num_experts": mixture.experts,
        "num_experts_per_tok": mixture.chosen,
        "moe_intermediate_size": mixture.intermediate,
        "experts_implementation": "eager",
    }
    if mixture.shared:
        block = Qwen3_5MoeSparseMoeBlock(Qwen3_5MoeTextConfig(**sizes, shared_expert_intermediate_size=mixture.shared))
    else:
        block = Qwen3MoeSparseMoeBlock(Qwen3MoeConfig(**sizes, norm_topk_prob=mixture.renormalise))
    torch.manual_seed(seed)
    for weight in block.requires_grad_(False).parameters():
        weight.copy_((torch.randn_like(weight) * weight.shape[-1] ** -0.5).bfloat16().half())
    return block


def tensors_of(block, fused=False):
    tensors = {f"mlp.{name}": tensor.clone() for name, tensor in block.state_dict().items()}
    if not fused:
        for expert, both in enumerate(tensors.pop("mlp.experts.gate_up_proj")):
            for name, half in zip(("gate_proj", "up_proj"), both.chunk(2), strict=True):
                tensors[f"mlp.experts.{expert}.{name}.weight"] = half.clone()
        for expert, down in enumerate(tensors.pop("mlp.experts.down_proj")):
            tensors[f"mlp.experts.{expert}.down_proj.weight"] = down.clone()
    return tensors


@pytest.fixture
def load(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def load(ops, mixture, tensors, format="full", rank=0, size=1, config=None):
        folder = next(folders)
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
        ranks = Ranks()
        ranks.rank, ranks.size = rank, size
        sizes = replace(read_architecture({"model_type": "llama"}, "test"), hidden=HIDDEN, mixture=mixture, ranks=ranks)
        loader = Loader(ops, StoredWeights(Checkpoint.find(str(folder))), format, rounds=config is None)
        experts = Experts.load(loader.under("mlp"), sizes)
        loader.weights.check_all_taken()
        return experts, loader

    return load


def half_ops(backend):
    return backend.ops(torch.float16 if backend.interpreted else torch.bfloat16)


def rows_of(ops, count):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(count)).to(ops.device, ops.dtype)


def expected(block, x):
    return block(x.cpu().float()[None])


@pytest.mark.parametrize("mixture", [PLAIN, SHARED], ids=["plain", "shared"])
def test_matches_transformers(backend, load, mixture):
    ops, block = backend.ops(), block_of(mixture)
    experts, _ = load(ops, mixture, tensors_of(block))
    for count in (4,) if backend.interpreted else (1, 9, 400):
        x = rows_of(ops, count)
        assert error(experts(x), expected(block, x)) < TOLERANCE[ops.dtype]


def test_half_precision_matches_transformers(backend, load):
    ops, mixture = half_ops(backend), PLAIN._replace(renormalise=True)
    block, x = block_of(mixture), rows_of(ops, 2)
    assert error(load(ops, mixture, tensors_of(block))[0](x), expected(block, x)) < TOLERANCE[ops.dtype]


def looped(experts, x):
    """Each row alone, through the back end's dense products with the very same matrices."""
    ops, bank, total = experts.ops, experts.bank, torch.zeros(1, *x.shape)
    for row, values in enumerate(x.split(1)):
        odds = ops.linear(values, experts.router).sum(0)[0].softmax(0).tolist()
        for expert in sorted(range(bank.experts), key=lambda expert: -odds[expert])[: bank.chosen]:
            output = ops.linear(ops.linear(values, bank.gate_up.each[expert]), bank.down.each[expert])
            total[0, row] += odds[expert] * output[0].float().cpu()
    return total


@pytest.mark.parametrize(("format", "tolerance"), [("fp8", 0.12), ("int8", 0.04), ("int4", 0.3)])
def test_quantised_experts_match_a_loop(backend, load, format, tolerance):
    if format == "fp8" and backend.kernels != "triton":
        pytest.skip("FP8 is for the GPU")
    ops, block = half_ops(backend), block_of(PLAIN)
    experts, _ = load(ops, PLAIN, tensors_of(block), format)
    assert (experts.router.format, experts.bank.gate_up.whole.format) == ("full", format)
    x = rows_of(ops, 1 if backend.interpreted else 5)
    got = experts(x)
    assert error(got, looped(experts, x)) < (1e-2 if backend.kernels == "torch" else 1e-5)
    assert error(got, expected(block, x)) < tolerance


def test_the_lower_id_wins_a_tie(backend, load):
    ops, block = backend.ops(), block_of(PLAIN)
    block.gate.weight[1:] = -block.gate.weight[0]
    experts, x = load(ops, PLAIN, tensors_of(block))[0], rows_of(ops, 1)
    x = torch.cat([x, -x])
    assert error(experts(x), looped(experts, x)) < TOLERANCE[ops.dtype]


def test_an_expert_may_take_every_row(backend, load):
    ops, block = backend.ops(), block_of(PLAIN._replace(experts=24))
    experts, _ = load(ops, PLAIN._replace(experts=24), tensors_of(block))
    x = rows_of(ops, 17 if backend.interpreted else 2100) * 1e-2 + rows_of(ops, 1)
    assert error(experts(x), expected(block, x)) < TOLERANCE[ops.dtype]


@pytest.mark.parametrize("format", ["full", "int4"])
def test_a_row_keeps_its_bits_in_any_batch(fused, load, format):
    if fused.interpreted and format != "full":
        pytest.skip("one format covers the grouping")
    ops = half_ops(fused)
    experts, _ = load(ops, SHARED, tensors_of(block_of(SHARED)), format)
    # Interpreted products are NumPy's, whose bits follow the tile. These counts share one.
    total, counts = (4, [2]) if fused.interpreted else (2100, [1, 2, 7, 16, 40, 130, 700])
    x, rng = rows_of(ops, total), random.Random(0)
    whole = experts(x)
    for count in counts:
        rows = rng.sample(range(total), count)
        assert torch.equal(experts(x[rows]), whole[:, rows])


@pytest.mark.filterwarnings("ignore:invalid value")
def test_padding_runs_no_expert_and_spoils_no_other_row(backend, load):
    ops, block = backend.ops(), block_of(PLAIN)
    experts, x = load(ops, PLAIN, tensors_of(block))[0], rows_of(ops, 6)
    x[1], x[2, 3], x[3] = torch.nan, torch.inf, -torch.inf
    got = experts(x, ints([1, 1, 1, 1, 0, 2]).to(ops.device))
    assert error(got[:, [0, 5]], expected(block, x[[0, 5]])) < TOLERANCE[ops.dtype]
    assert not got[0, 1:5].any()


def test_the_ranks_parts_sum_to_the_whole(backend, load):
    ops, block = backend.ops(), block_of(SHARED)
    ranks, x = [load(ops, SHARED, tensors_of(block), rank=rank, size=3)[0] for rank in range(3)], rows_of(ops, 2)
    assert sum(experts.bank.held for experts in ranks) == SHARED.experts
    assert error(torch.stack([experts(x) for experts in ranks]).sum(0), expected(block, x)) < TOLERANCE[ops.dtype]


def test_every_rank_needs_an_expert(load):
    with pytest.raises(LaunchError, match="6 experts cannot be split across 8 ranks"):
        load(TorchOps(CPU, torch.float32), PLAIN, tensors_of(block_of(PLAIN)), size=8)


def test_a_replay_routes_anew(backend, load):
    if backend.interpreted:
        pytest.skip("the interpreter has no graphs")
    ops, block = backend.ops(), block_of(SHARED)
    experts, x = load(ops, SHARED, tensors_of(block))[0], rows_of(ops, 2)
    out = torch.empty(1, *x.shape, device=ops.device)
    replay = ops.capture(lambda: out.copy_(experts(x)))
    x.neg_()
    replay()
    assert error(out, expected(block, x)) < TOLERANCE[ops.dtype]


@pytest.mark.parametrize("stored_fused", [False, True], ids=["stored apart", "stored fused"])
def test_either_layout_loads_and_updates_the_other(backend, load, stored_fused):
    ops, old, new = backend.ops(), block_of(PLAIN), block_of(PLAIN, seed=1)
    (experts, loader), x = (
        load(ops, PLAIN, tensors_of(old, stored_fused)),
        rows_of(ops, 1 if backend.interpreted else 9),
    )
    assert error(experts(x), expected(old, x)) < TOLERANCE[ops.dtype]
    WeightUpdater(ops, loader.loaded, Ledger()).from_tensors(tensors_of(new, not stored_fused))
    assert error(experts(x), expected(new, x)) < TOLERANCE[ops.dtype]


def test_a_stack_holds_no_second_copy(backend):
    ops, sources = backend.ops(), []

    def matrices():
        for _ in range(3):
            source = torch.randn(2, 64, 64, device=ops.device)
            sources.append(StorageWeakRef(source.untyped_storage()))
            yield ops.pack(source[0], None, Role.PLAIN, "full")

    stack = ops.experts.stack(matrices(), 3)
    assert len(stack.each) == 3
    assert all(source.expired() for source in sources)


def published_in_fp8(block):
    """Fused tensors with a scale for each block of 4 by 32. The block's own weights are rounded to match."""
    tensors = tensors_of(block, fused=True)
    for name, weight in block.experts.named_parameters():
        experts, outputs, inputs = weight.shape
        scale = (torch.rand(experts, outputs // 4, -(-inputs // 32)) + 1) / 64
        spread = scale.repeat_interleave(4, 1).repeat_interleave(32, 2)[..., :inputs]
        levels = (weight / spread).to(FP8)
        weight.copy_(levels.float() * spread)
        tensors |= {f"mlp.experts.{name}": levels, f"mlp.experts.{name}_scale_inv": scale}
    return tensors, {"quant_method": "fp8", "weight_block_size": [4, 32]}


def test_a_published_fp8_checkpoint_loads(backend, load):
    ops, block = half_ops(backend), block_of(SHARED)
    tensors, config = published_in_fp8(block)
    experts, x = load(ops, SHARED, tensors, "fp8", config=config)[0], rows_of(ops, 1)
    assert error(experts(x), expected(block, x)) < 0.06  # the GPU rounds activations to FP8 too


def test_experts_must_be_quantised_alike(load):
    tensors, name = tensors_of(block_of(PLAIN)), "mlp.experts.4.down_proj.weight"
    tensors |= {name: tensors[name].to(FP8), f"{name}_scale_inv": torch.ones(1, 1)}
    with pytest.raises(LaunchError, match=r"mlp\.experts\.4 is not quantised in the same way as mlp\.experts\.0"):
        load(TorchOps(CPU, torch.float32), PLAIN, tensors, "fp8", config={"quant_method": "fp8"})
