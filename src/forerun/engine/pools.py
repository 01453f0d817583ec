"""Dividing the memory budget among the target's caches, and making them."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch

from forerun.cache.kv import WindowCache
from forerun.cache.model import ModelCache
from forerun.cache.pool import PagePool
from forerun.config.passes import GIB
from forerun.config.settings import Settings
from forerun.engine.keepers import Keeper, SnapshotKeeper, WindowKeeper, window_claim
from forerun.engine.lineup import Lineup
from forerun.engine.memory import Allowance, pool_pages
from forerun.errors import LaunchError
from forerun.models.architecture import Architecture
from forerun.models.decoder import Decoder
from forerun.ops.records import FP8, Tables
from forerun.runtime.tables import zeros

logger = logging.getLogger("forerun")

# The most of the memory left for caches that goes to sliding layers, and to snapshots of recurrent ones.
_WINDOW_SHARE, _SNAPSHOT_SHARE = 0.7, 0.25


class Pools(NamedTuple):
    pool: PagePool
    cache: ModelCache
    keeper: Keeper


def make_pools(settings: Settings, model: Decoder, lineup: Lineup, tables: Tables, allowance: Allowance) -> Pools:
    ops, sizes, size, rows = model.ops, model.sizes, settings.page_size, len(tables.length)
    dtype = FP8 if settings.kv_cache_dtype == "fp8_e4m3" else ops.dtype
    sliding = tuple(layer for layer, window in enumerate(sizes.windows) if window and window < settings.context_length)
    if len(sliding) == sizes.kv_shape.layers:  # then the main pool is theirs
        sliding = ()
    full_shape = sizes.kv_shape._replace(layers=sizes.kv_shape.layers - len(sliding))
    window_shape = full_shape._replace(layers=len(sliding))
    drafts = (drafter.needs.kv for drafter in lineup.drafters)
    token_bytes = full_shape.token_bytes(dtype) + sum(shape.token_bytes(ops.dtype) for shape in drafts if shape)
    if ops.device.type == "cpu":  # pages that were never written do not count as used yet
        allowance = allowance.less(sum(drafter.needs.state_bytes for drafter in lineup.drafters))

    keeper, beside = Keeper(), 0
    spare = allowance.left - (settings.max_total_tokens or 0) * token_bytes  # a pool of a given size comes first
    if sliding:
        keeper, beside = _keep_windows(settings, sizes, lineup, size * window_shape.token_bytes(dtype), spare)
    elif shape := sizes.recurrent_shape:
        state_bytes, row_bytes = shape.state_bytes(ops.dtype), shape.row_bytes(ops.dtype, lineup.lookahead)
        keeper, beside = _keep_states(settings, sizes, lineup, state_bytes, rows, row_bytes, spare)

    pool = PagePool(
        sizes.ranks.least(pool_pages(settings, allowance.less(beside), token_bytes, lineup.lookahead)), size
    )
    logger.info(f"The KV pool holds {pool.pages * size} tokens ({pool.pages * size * token_bytes / GIB:.1f} GiB)")
    recurrent = model.recurrent_cache(rows, lineup.lookahead, keeper.companions.count)
    cache = model.cache_of(full_shape.allocate(pool.all_slots, ops, dtype), recurrent)
    if sliding:
        kv = window_shape.allocate((keeper.companions.count + 1) * size, ops, dtype)
        slots, twin = (zeros(shape, torch.int32, ops.device) for shape in (tables.slots.shape, (pool.all_slots,)))
        cache = replace(cache, window=WindowCache(ops, kv, slots, twin), window_layers=sliding)
    return Pools(pool, cache, keeper)


def _keep_windows(
    settings: Settings, sizes: Architecture, lineup: Lineup, page_bytes: int, spare: int
) -> tuple[Keeper, int]:
    """The keeper of sliding layers' pages, and the bytes that those take."""
    window, size, chunk = max(filter(None, sizes.windows)), settings.page_size, settings.chunked_prefill_size
    # A window for each running request and two chunks, and as much again for prefix hits; but never under one.
    claim = window_claim(window, size, lineup.lookahead, lineup.shift)
    useful = (settings.max_running_requests * claim + 2 * chunk // size) * (1 if settings.disable_radix_cache else 2)
    fitting = int(_WINDOW_SHARE * spare) // page_bytes
    asked = (settings.max_total_tokens or fitting * size) // size
    pages = sizes.ranks.least(max(min(useful, fitting, asked), claim))
    taken = (pages + 1) * page_bytes
    logger.info(f"Sliding layers keep {pages * size} tokens ({taken / GIB:.1f} GiB)")
    return WindowKeeper(pages, window, size, lineup.lookahead, lineup.shift, chunk), taken


def _keep_states(
    settings: Settings, sizes: Architecture, lineup: Lineup, state_bytes: int, rows: int, row_bytes: int, spare: int
) -> tuple[Keeper, int]:
    """The keeper of recurrent layers' snapshots, and the bytes that those take along with the running states."""
    running, fewer = rows * row_bytes, spare // 2 // row_bytes - 1
    if running > spare and fewer > 0:  # otherwise only a larger budget helps, as `pool_pages` will say
        raise LaunchError(
            f"The recurrent states of {rows - 1} requests take {running / GIB:.1f} GiB, and "
            f"{spare / GIB:.1f} GiB are left for them; --max-running-requests {fewer} would fit."
        )
    fitting = int(_SNAPSHOT_SHARE * max(spare - running, 0)) // state_bytes
    snapshots = 0 if settings.disable_radix_cache else sizes.ranks.least(min(fitting, 8 * rows))
    taken = running + snapshots * state_bytes
    logger.info(f"Recurrent layers keep {rows - 1} states and {snapshots} snapshots ({taken / GIB:.1f} GiB)")
    return SnapshotKeeper(snapshots, settings.page_size, lineup.shift), taken
