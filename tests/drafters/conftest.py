from contextlib import closing
from functools import cache

import pytest

from tests.drafters import layouts
from tests.engine.conftest import device, launch, plain  # noqa: F401
from tests.engine.driving import one_by_one, start


@pytest.fixture(scope="session")
def saved_target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    return folder, layouts.save_target(folder)


@pytest.fixture(scope="session")
def target(saved_target):
    return saved_target[0]


@pytest.fixture(scope="session")
def model(saved_target):
    """The target, as the references see it."""
    return saved_target[1]


@pytest.fixture(scope="session")
def pair(model, tmp_path_factory):
    """Saves a layout once."""
    return cache(lambda layout: layout(model).save(tmp_path_factory.mktemp(layout.__name__)))


@pytest.fixture(scope="session")
def truth(target, model, device):  # noqa: F811
    """Plain decoding's answers in fp32."""
    known = {}

    def truth(jobs):
        for job in jobs:
            if repr(job) not in known:
                (known[repr(job)],) = one_by_one(core, [job])
                model.learn(job.prompt + known[repr(job)].tokens)
        return [known[repr(job)] for job in jobs]

    with closing(start(target, device, speculative_algorithm="NONE", dtype="float32")) as core:
        yield truth
