"""Checks on how ranks and replicas are spread. They need no facts, so they run before any process starts."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import LaunchError


def check_layout(given: Mapping[str, Any]) -> None:
    ranks, replicas, nodes, experts = (given.get(name, 1) for name in ("tp_size", "dp_size", "nnodes", "ep_size"))
    if replicas > 1 and nodes > 1:
        raise LaunchError(
            "--dp-size starts replicas on one machine; with --nnodes, launch each by itself, and then a router"
        )
    if ranks % nodes:
        raise LaunchError(f"--tp-size {ranks} must be a multiple of --nnodes {nodes}")
    if given.get("node_rank", 0) >= nodes:
        raise LaunchError(f"--node-rank {given['node_rank']} must be below --nnodes {nodes}")
    if nodes > 1 and "dist_init_addr" not in given:
        raise LaunchError(f"--nnodes {nodes} needs --dist-init-addr, the HOST:PORT of machine 0")
    if ranks % experts:
        raise LaunchError(f"--ep-size {experts} must divide --tp-size {ranks}; experts are spread over all the ranks")
