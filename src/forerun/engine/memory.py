"""How much memory there is, and how many KV pages it holds."""

from typing import NamedTuple

import psutil
import torch

from forerun.config.passes import GIB
from forerun.config.settings import Settings
from forerun.errors import LaunchError
from forerun.runtime.host_memory import describe_resource_limits, get_host_memory


class Allowance(NamedTuple):
    """Bytes of the device's memory."""

    left: int  # of the budget, for caches
    loaded: int  # since launch
    free: int
    total: int

    def less(self, taken: int) -> "Allowance":
        return Allowance(self.left - taken, self.loaded + taken, self.free - taken, self.total)


def free_and_total(device: torch.device) -> tuple[int, int]:
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.empty_cache()
        return module.mem_get_info(device)
    return get_host_memory()


def check_weights_fit(weight_bytes: int, device: torch.device) -> None:
    free, _ = free_and_total(device)
    if weight_bytes > free:
        limits = describe_resource_limits() if device.type == "cpu" else ""
        raise LaunchError(
            f"The weights take {weight_bytes / GIB:.1f} GiB, and {device} has {free / GIB:.1f} GiB free.{limits}"
        )


def used(device: torch.device) -> int:
    """On a CPU, by this process alone: other ranks and replicas load their weights at the same time."""
    if device.type == "cpu":
        own = psutil.Process().memory_info()
        return own.rss - getattr(own, "shared", 0)
    free, total = free_and_total(device)
    return total - free


def allowance(settings: Settings, device: torch.device, used_at_launch: int) -> Allowance:
    free, total = free_and_total(device)
    loaded = max(used(device) - used_at_launch, 0)
    cache_bytes = min(settings.mem_fraction_static * total - loaded, free, settings.max_cache_bytes or free)
    return Allowance(int(cache_bytes), loaded, free, total)


def pool_pages(settings: Settings, memory: Allowance, token_bytes: int, lookahead: int) -> int:
    """`token_bytes` covers the drafts.

    The pages for one step's `lookahead` tokens come on top of `max_total_tokens`, so that the usable context does not
    depend on the drafter.
    """
    left, loaded, free, total = memory
    fitting, page_size, asked = left // token_bytes, settings.page_size, settings.max_total_tokens
    lookahead_pages = -(-lookahead // page_size)
    min_pages = -(-max(asked or 0, 2) // page_size) + lookahead_pages
    wanted = (min_pages + 1) * page_size  # with the padding page
    if fitting < wanted:
        fraction = (loaded + wanted * token_bytes) / total + 0.01
        advice = (
            f"--mem-fraction-static {fraction:.2f} would fit" if wanted * token_bytes < free else "more is not free"
        )
        raise LaunchError(
            f"Too little memory for a KV pool of {asked or wanted} tokens: --mem-fraction-static "
            f"{settings.mem_fraction_static} of {total / GIB:.1f} GiB leaves room for {max(fitting, 0)} after "
            f"{loaded / GIB:.1f} GiB for the model; {advice}."
        )
    if asked is not None:
        return min_pages
    useful = settings.max_running_requests * (-(-settings.context_length // page_size) + lookahead_pages)
    return min(fitting // page_size - 1, useful)
