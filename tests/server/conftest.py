import contextlib
import threading

import pytest
import uvicorn

from forerun.api.frontend import Frontend
from forerun.api.hosts import ThreadHost
from forerun.server.app import make_app
from forerun.server.connections import HeaderTimeoutProtocol
from forerun.server.keys import Keys
from forerun.server.listener import bind, listen
from tests.api.families import FAMILIES
from tests.api.scripted import ScriptedCore
from tests.tiny import END, save_model


@pytest.fixture(scope="module", autouse=True)
def no_certificates(tmp_path_factory):
    """Every new client would read them all, which takes longer than its request."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SSL_CERT_FILE", raising=False)
        patch.setenv("SSL_CERT_DIR", str(tmp_path_factory.mktemp("certificates")))
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, tokenizer=True)
    return folder


@pytest.fixture
def family(scripted, tmp_path):
    """Starts a server with a family's template and markers. Also returns how to script an answer, and its tokenizer."""

    def start(name, **settings):
        tokenizer = FAMILIES[name]()
        tokenizer.save_pretrained(tmp_path / name)
        url, core = scripted(tmp_path / name, **settings)

        def say(text):
            core.runs = [*([token] for token in tokenizer.encode(text)), [END]]

        return url, core, say, tokenizer

    return start


@pytest.fixture
def scripted(folder):
    """Starts a server on a scripted core, and returns its URL and the core."""
    with contextlib.ExitStack() as stack:

        def start(folder=folder, api_key=None, admin_api_key=None, keep_alive_seconds=75, **settings):
            core = ScriptedCore(folder, **settings)
            frontend = Frontend(ThreadHost(lambda: core))
            listener = bind("127.0.0.1", 0)
            url = listen(listener)
            core.app = make_app(frontend, Keys(api_key, admin_api_key))
            options = {"http": HeaderTimeoutProtocol, "timeout_keep_alive": keep_alive_seconds}
            server = uvicorn.Server(uvicorn.Config(core.app, log_config=None, lifespan="off", ws="none", **options))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            stack.callback(frontend.close)
            return url, core

        yield start
