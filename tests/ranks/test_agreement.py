"""Ranks that differ are found out. Threads play the ranks, over real connections."""

import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from forerun.api import meeting, wire
from forerun.api.team import Team
from forerun.config.resolve import check_given, resolve
from forerun.engine import agreement
from forerun.engine.core import Core
from forerun.engine.launch import gather_facts
from forerun.engine.messages import Update
from forerun.engine.plan import Growth, Plan, TreeEntry
from forerun.errors import EngineError, LaunchError, RequestError
from forerun.models.checkpoint import Checkpoint
from forerun.models.decoder import load_target
from forerun.models.families import read_architecture
from forerun.models.update import WeightUpdater
from forerun.models.weights import Ledger, Loader, StoredWeights
from forerun.ops.torch.backend import TorchOps
from tests import tiny
from tests.engine.driving import job

PAIR = meeting.Spread.of({"tp_size": 2, "dist_timeout": 30})


def meet(spread, *callers):
    """Rank 0's connections, and those of the callers, each a rank and its idea of the spread."""
    listener = meeting.open_listener(spread)
    theirs = [meeting.call(listener.getsockname(), *caller) for caller in callers]
    return dict(meeting.arrivals(listener, spread)), theirs


@pytest.fixture
def on_both():
    """Runs a function on two ranks, and gives what each returned or raised."""
    ours, (theirs,) = meet(PAIR, (1, PAIR))
    teams = [Team(rank, PAIR, lambda last: threading.Event().wait()) for rank in range(2)]
    teams[0].add(1, ours[1])
    teams[1].add(0, theirs)

    def on_both(function):
        with ThreadPoolExecutor(2) as pool:
            return [future.exception() or future.result() for future in [pool.submit(function, team) for team in teams]]

    yield on_both
    for team in teams:
        team.take_leave(("stopped", None))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, seed in ("first", 0), ("copy", 0), ("other", 1):
        tiny.save_model(folder / name, seed=seed)
    return folder


def settle(team, given, **chosen):
    given = check_given({"device": "cpu", **given})
    settings = replace(resolve(given, gather_facts(given)).settings, **chosen)
    return agreement.common_settings(settings, given, "a CPU", team)


def test_defaults_are_rank_0s_and_paths_are_a_machines_own(on_both, models):
    given = [{"model_path": models / "first"}, {"model_path": models / "copy", "cpu_threads": 7, "port": 1}]
    chosen = [{"speculative_drafters": ("NGRAM",)}, {"speculative_drafters": ("NGRAM", "SELF")}]
    _, second = on_both(lambda team: settle(team, given[team.rank], **chosen[team.rank]))
    assert (second.speculative_drafters, second.cpu_threads) == (("NGRAM",), 7)
    assert second.model_path == str(models / "copy")


@pytest.mark.parametrize(
    ("model", "more", "message"),
    [
        ("other", {}, "differ in the model's files"),
        ("copy", {"page_size": 8}, "differ in --page-size: rank 1 has 8, and rank 0 has none"),
    ],
)
def test_other_files_or_settings_are_refused_on_every_rank(on_both, models, model, more, message):
    given = [{"model_path": models / "first"}, {"model_path": models / model, **more}]
    for error in on_both(lambda team: settle(team, given[team.rank])):
        assert isinstance(error, LaunchError) and message in str(error)


def test_new_weights_are_committed_on_all_ranks_or_none(on_both, models):
    def update_ranks(*names):
        """Returns each rank's error, and its final norm weight afterwards."""
        checkpoint, ops = Checkpoint.find(str(models / "first")), TorchOps(torch.device("cpu"), torch.float32)
        sizes = read_architecture(checkpoint.read_json("config.json"), "first")
        loaders = [Loader(ops, StoredWeights(checkpoint)) for _ in names]
        for loader in loaders:
            load_target(loader, sizes, 4)

        def update(team):
            updater, path = WeightUpdater(ops, loaders[team.rank].loaded, Ledger()), str(models / names[team.rank])
            agreement.commit_on_all_ranks(partial(updater.stage_checkpoint, path, None, sizes, {}), team)

        return on_both(update), [loader.loaded.made[-1].result.tolist() for loader in loaders]

    old, new = (load_file(models / name / "model.safetensors")["model.norm.weight"] for name in ("first", "other"))
    assert update_ranks("other", "other") == ([None, None], [new.tolist()] * 2)
    for name in "copy", "absent":
        errors, weights = update_ranks("other", name)
        assert all(isinstance(error, RequestError) and str(error).startswith("Rank 1: ") for error in errors)
        assert weights == [old.tolist()] * 2


def test_checkpoint_replaced_between_the_loads_of_two_ranks_stops_the_launch(on_both, models, tmp_path):
    (link := tmp_path / "latest").symlink_to(models / "first")
    checkpoints = [Checkpoint.find(str(link)) for _ in range(2)]
    StoredWeights(checkpoints[0])
    link.unlink()
    link.symlink_to(models / "other")
    StoredWeights(checkpoints[1])
    error, _ = on_both(lambda team: agreement.check_checkpoint_unchanged(checkpoints[team.rank], team))
    assert isinstance(error, LaunchError) and "changed while" in str(error)


def test_weights_that_only_some_ranks_take_are_fatal(on_both):
    def change(refuse):
        if refuse:
            raise RequestError("no")

    def outcomes(*refusals):
        return list(map(type, on_both(lambda team: agreement.all_or_none(lambda: change(refusals[team.rank]), team))))

    assert outcomes(True, True) == [RequestError] * 2
    assert outcomes(False, True) == outcomes(True, False) == [EngineError] * 2


def test_a_rank_that_goes_astray_stops(on_both):
    def plan(length, page):
        return Plan([], [Growth(1, 0, [page])], [], [TreeEntry(1, job(0, [1], 9), length, 0, 0, 1.0)], [], 0, False)

    def update(token):
        return [Update(0, [token], None, 0, [None], None, None, 0, 0)]

    assert on_both(lambda team: agreement.check_same_plan(plan(3, 4), team)) == [None, None]
    for stray, message in [
        (lambda team: agreement.check_same_plan(plan(3 + team.rank, 4), team), "disagree about a step's plan"),
        (lambda team: agreement.check_same_plan(plan(3, 4 + team.rank), team), "disagree about a step's plan"),
        (lambda team: agreement.check_same_tokens(update(team.rank), team), "disagree about a step's tokens"),
        (lambda team: team.decide(f"turn {team.rank}", True), "rank 0 is at turn 0, and rank 1 at turn 1"),
    ]:
        _, error = on_both(stray)
        assert isinstance(error, EngineError) and message in str(error)


@pytest.mark.parametrize(
    ("callers", "message"),
    [
        ([(1, 4)], "Rank 1 has --tp-size 4, and rank 0 has 3"),
        ([(1, 3), (1, 3)], "Rank 1 joined twice"),
        ([(1, 3)], r"Rank 2 did not join in 0.2 s \(--dist-timeout\)"),
    ],
)
def test_a_meeting_that_goes_wrong(callers, message):
    spread = replace(PAIR, tp_size=3, dist_timeout=0.2)
    with pytest.raises(LaunchError, match=message):
        meet(spread, *[(rank, replace(spread, tp_size=size)) for rank, size in callers])


def test_another_version_is_refused_and_a_stray_client_is_ignored():
    listener = meeting.open_listener(PAIR)
    greeting = json.dumps({"rank": 1, "Forerun": "0.0.1", "--tp-size": 2, "--nnodes": 1})
    with socket.create_connection(listener.getsockname()) as stray:
        stray.sendall(b"GET /health HTTP/1.1\r\n\r\n")
    with socket.create_connection(listener.getsockname()) as old:
        old.sendall(greeting.encode().ljust(256))
        with pytest.raises(LaunchError, match=r"Rank 1 has Forerun '0\.0\.1'"):
            list(meeting.arrivals(listener, PAIR))
        assert next(wire.messages(old.makefile("rb")))[0] == "refused"


@pytest.mark.parametrize("address", ["host", "host:port", "host:70000", ":5000", "::1:5000", "0.0.0.0:5000"])
def test_a_bad_address_is_named(address):
    with pytest.raises(LaunchError, match="--dist-init-addr must"):
        meeting.open_listener(replace(PAIR, nnodes=2, dist_init_addr=address))


def test_tensors_cross_whole_or_not_at_all():
    tied = torch.randn(3, 5).bfloat16()
    tensors = {"a": tied, "b": tied, "c": torch.nn.Parameter(torch.randn(4, 6)).T}
    sent = b"".join([*wire.pieces(("update", (1, (tensors, "v2")))), *wire.pieces(("flush", None))])
    (_, (call, (received, version))), after = wire.messages(io.BytesIO(sent))
    assert (call, version, after) == (1, "v2", ("flush", None))
    torch.testing.assert_close(received, tensors, atol=0, rtol=0)
    for end in range(0, len(sent) - len(wire.encode(after)), 7):
        assert not list(wire.messages(io.BytesIO(sent[:end])))


def test_a_lone_core_refuses_to_be_one_of_several(models):
    with pytest.raises(LaunchError, match="--tp-size"):
        Core({"model_path": models / "first", "tp_size": 2})
