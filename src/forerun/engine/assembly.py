"""Building an engine's parts from its settings."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch

from forerun.config.settings import Settings
from forerun.drafters.contract import Setup
from forerun.drafters.registry import drafter_class
from forerun.engine.agreement import check_checkpoint_unchanged
from forerun.engine.forest import SAMPLED_TREES
from forerun.engine.launch import end_tokens, generation_config, target_config, tokenizer_files
from forerun.engine.lineup import Lineup
from forerun.engine.memory import allowance, check_weights_fit, used
from forerun.engine.messages import Ready
from forerun.engine.pools import make_pools
from forerun.engine.scheduler import Policy, Scheduler
from forerun.engine.simulation import Simulation
from forerun.engine.speculator import Speculator
from forerun.engine.state import DeviceState
from forerun.engine.step import Launcher
from forerun.engine.verifier import Verifier
from forerun.models.checkpoint import Checkpoint
from forerun.models.decoder import Decoder, load_target
from forerun.models.drafts.source import DraftSource
from forerun.models.families import read_architecture
from forerun.models.precision import Precision
from forerun.models.update import WeightUpdater
from forerun.models.weights import Loader, open_weights
from forerun.ops.backends import load_backend
from forerun.ops.records import MAX_CAPACITY, MAX_TOP
from forerun.runtime.devices import open_device
from forerun.runtime.graphs import Graphs, entry_bucket
from forerun.runtime.ranks import Ranks
from forerun.runtime.tables import PlaceTable
from forerun.runtime.transfer import Outbox

logger = logging.getLogger("forerun")

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Parts(NamedTuple):
    scheduler: Scheduler
    launcher: Launcher
    updater: WeightUpdater
    ready: Ready


@contextmanager
def phase(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    logger.info(f"{name} in {time.perf_counter() - start:.1f} s")


def assemble(settings: Settings, ranks: Ranks) -> Parts:
    device = open_device(settings.device, settings.base_gpu_id + ranks.local)
    if device.type == "cpu":
        torch.set_num_threads(settings.cpu_threads)
    ranks.connect(device)
    ops, sampler = load_backend(settings.kernel_backend, settings.sampling_backend, device, _DTYPES[settings.dtype])
    checkpoint = Checkpoint.find(settings.model_path, settings.revision, settings.download_dir)
    config = target_config(checkpoint, settings.json_model_override_args)
    sizes = replace(read_architecture(config, checkpoint.name), ranks=ranks)
    precision = Precision.choose(config, checkpoint.name, settings.quantization, settings.load_format == "dummy")
    check_weights_fit(precision.own_bytes(sizes, ops), device)
    used_at_launch = used(device)

    rows, rope_positions = entry_bucket(settings.max_running_requests) + 1, settings.context_length + MAX_CAPACITY
    with phase(f"Loaded {checkpoint.name}"):
        loader = Loader(ops, open_weights(checkpoint, settings.load_format, ops), *precision, fine=True)
        model = load_target(loader, sizes, rope_positions)
    source = DraftSource(settings, model, checkpoint, rope_positions)
    setup, drafters = Setup(settings, ops, sampler, model, source, rows, rope_positions), {}
    for name in settings.speculative_drafters:
        with phase(f"Loaded the {name} drafter"):
            drafters[name] = drafter_class(name)(setup)
    simulated = settings.speculative_simulate_acc_len is not None
    lineup = Lineup(drafters, settings.speculative_num_draft_tokens, simulated)

    pages_each = -(-(settings.context_length + lineup.lookahead) // settings.page_size)
    state = DeviceState(
        ops, settings.max_running_requests, pages_each * settings.page_size, sizes.vocabulary, lineup.depth
    )
    pool, cache, keeper = make_pools(settings, model, lineup, state.tables, allowance(settings, device, used_at_launch))
    draft_shapes = [drafter.needs.kv for drafter in lineup.drafters]
    draft_kvs = [shape.allocate(pool.all_slots, ops) if shape else cache.full.kv for shape in draft_shapes]

    graphs = Graphs(ops, 0 if settings.disable_cuda_graph else settings.cuda_graph_max_bs)
    peek = device.type == "cpu" and settings.disable_overlap_schedule
    speculator = Speculator(lineup, draft_kvs, cache, ops, ranks, state, graphs, settings.chunked_prefill_size, peek)
    simulation = None
    if simulated:
        simulation = Simulation(settings, ops, lineup.depth, len(lineup.voter_names) - 1, rows, sizes.vocabulary)
    outbox = Outbox(_most_result_words(lineup, rows, settings.chunked_prefill_size), device)
    verifier = Verifier(
        ops, sampler, ranks, model, cache, state, speculator, PlaceTable(rows, device), simulation, outbox
    )
    policy = Policy(
        max_running=settings.max_running_requests,
        chunk_size=settings.chunked_prefill_size,
        lookahead=lineup.lookahead,
        shift=lineup.shift,
        prefix_cache=not settings.disable_radix_cache,
        drafts_resume=not any(drafter.needs.state_bytes for drafter in lineup.drafters),
    )

    pool_tokens = (pool.pages - pool.pages_for(lineup.lookahead)) * pool.page_size
    context_length = min(settings.context_length, pool_tokens)
    if context_length < settings.context_length:
        logger.warning(f"The KV pool limits the context to {context_length} of {settings.context_length} tokens.")
    ready = _describe(settings, checkpoint, config, model, precision, context_length, pool_tokens)
    updater = WeightUpdater(ops, loader.loaded, source.target_loader.loaded)
    check_checkpoint_unchanged(checkpoint, ranks)
    launcher = Launcher(verifier, graphs, pool, settings.sampling_backend == "numba")
    return Parts(Scheduler(pool, policy, keeper), launcher, updater, ready)


def _most_result_words(lineup: Lineup, rows: int, chunk_size: int) -> int:
    """A bound on what `Verifier.run` sends."""
    per_entry = 2 * (lineup.depth + 3) + lineup.capacity + lineup.width
    per_sample = 2 + 3 * MAX_TOP
    sampled_trees = SAMPLED_TREES * (len(lineup.stages) + 5) * (lineup.capacity + 1)
    return 2 * rows * per_entry + (max(rows * (lineup.width + 1), 1024) + chunk_size) * per_sample + sampled_trees


def _describe(
    settings: Settings,
    checkpoint: Checkpoint,
    config: dict[str, Any],
    model: Decoder,
    precision: Precision,
    context: int,
    pool_tokens: int,
) -> Ready:
    sizes, generation = model.sizes, generation_config(checkpoint)
    return Ready(
        settings=asdict(settings),
        tokenizer_folder=None if settings.skip_tokenizer_init else str(tokenizer_files(settings).folder),
        vocab_size=sizes.vocabulary,
        context_length=context,
        pool_tokens=pool_tokens,
        end_tokens=end_tokens(checkpoint, config, sizes.vocabulary),
        sampling_defaults={key: generation[key] for key in _SAMPLING_DEFAULTS if generation.get(key) is not None},
        model_type=config["model_type"],
        architectures=config.get("architectures") or [],
        weight_bytes=precision.step_bytes(sizes, model.ops),
    )
