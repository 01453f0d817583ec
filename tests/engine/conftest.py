from contextlib import closing

import pytest
import torch

from tests import tiny
from tests.engine import scripted
from tests.engine.driving import start

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    tiny.save_model(folder)
    return folder


@pytest.fixture(scope="session")
def draft(tmp_path_factory, target):
    """The target with some noise, so that it guesses well but not always."""
    folder = tmp_path_factory.mktemp("draft")
    tiny.save_disturbed(target, folder)
    return folder


@pytest.fixture(scope="session")
def plain(target, device):
    """The simplest way to decode: the standard that every other configuration must meet."""
    simplest = {"disable_radix_cache": True, "disable_overlap_schedule": True, "disable_cuda_graph": True}
    with closing(start(target, device, speculative_algorithm="NONE", **simplest)) as core:
        yield core


@pytest.fixture
def launch(target, device, monkeypatch):
    """Starts cores, for which the SCRIPTED drafter is installed, and closes them after the test."""
    scripted.install(monkeypatch)
    cores = []

    def launch(model=target, **settings):
        cores.append(start(model, device, **settings))
        return cores[-1]

    yield launch
    for core in cores:
        core.close()
