import pytest

import forerun
from tests.api.scripted import TOKENIZER, ScriptedCore


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture
def scripted(tokenizer_folder, monkeypatch):
    """Makes an Engine on a scripted core, and returns both."""
    made = []

    def make(folder=tokenizer_folder, **settings):
        core = ScriptedCore(folder, **settings)
        monkeypatch.setattr("forerun.api.engine.load_core", lambda given: core)
        made.append((forerun.Engine(), core))
        return made[-1]

    yield make
    for engine, core in made:
        core.unstuck.set()
        engine.shutdown()
