"""DNS rebinding and cross-site requests."""

import asyncio

import httpx
import pytest

from forerun.config.given import check_given
from forerun.errors import LaunchError
from forerun.server.front import make_front
from forerun.server.keys import Keys
from forerun.server.origins import HostPolicy

BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0"}
CROSS_SITE = BROWSER | {"Sec-Fetch-Site": "cross-site"}


def get_status_codes(url, hosts, headers=None):
    with httpx.Client(base_url=url, headers=headers) as client:
        return {host: client.get("/server_info", headers={"Host": host}).status_code for host in hosts}


def test_keyless_loopback_server_accepts_only_known_hosts(scripted):
    url, _ = scripted(allowed_hosts=("llm.example",))
    allowed = ["localhost:1", "LOCALHOST.", "a.localhost", "127.0.0.1:1", "[::1]:1", "192.0.2.1", "LLM.example:443"]
    refused = ["other.example", "localhost.other.example", "127.0.0.1.other.example", "a.llm.example", "[", "x"]
    assert get_status_codes(url, allowed + refused) == dict.fromkeys(allowed, 200) | dict.fromkeys(refused, 403)
    assert "--allowed-hosts" in httpx.get(url, headers={"Host": "other.example"}).json()["message"]


@pytest.mark.parametrize(
    ("settings", "program_status", "browser_status"),
    [
        ({"admin_api_key": "admin"}, 403, 403),
        ({"api_key": "key"}, 200, 200),
        ({"allowed_hosts": ("*",)}, 200, 200),
        ({"host": "0.0.0.0"}, 200, 403),  # Only the setting: the fixture always binds to loopback.
        ({"host": "other.example"}, 200, 200),
    ],
)
def test_unknown_host_depends_on_key_and_address(scripted, settings, program_status, browser_status):
    url, _ = scripted(**settings)
    for headers, expected in [({}, program_status), (BROWSER, browser_status)]:
        assert get_status_codes(url, ["other.example"], headers | {"x-api-key": "key"}) == {"other.example": expected}


def test_only_programs_and_own_pages_flush_the_cache(scripted):
    url, core = scripted(allowed_hosts=("llm.example",))
    with httpx.Client(base_url=url) as client:
        for method, headers, is_allowed in [
            ("GET", {}, True),
            ("GET", {"User-Agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.5"}, True),
            ("GET", BROWSER | {"Sec-Fetch-Site": "none"}, True),
            ("POST", BROWSER | {"Sec-Fetch-Site": "same-origin", "Origin": "https://proxy.example"}, True),
            ("POST", BROWSER | {"Origin": url}, True),
            ("POST", BROWSER | {"Origin": "http://llm.example:8080"}, True),
            ("POST", CROSS_SITE | {"Authorization": "Bearer unused"}, True),
            ("POST", CROSS_SITE | {"Authorization": "Bearer"}, True),  # an empty key
            ("POST", CROSS_SITE | {"Origin": "app://.", "Content-Type": "application/json"}, False),
            ("POST", CROSS_SITE | {"Content-Type": "text/plain; application/json"}, False),
            ("POST", CROSS_SITE | {"Content-Type": "application/x-www-form-urlencoded"}, False),
            ("GET", CROSS_SITE, False),
            ("GET", BROWSER, False),
            ("POST", BROWSER | {"Sec-Fetch-Site": "same-site"}, False),
            ("POST", {"Origin": "http://other.example"}, False),
            ("POST", {"Origin": "http://127.0.0.1:1"}, False),
            ("POST", {"Origin": "null"}, False),
        ]:
            flush_count = core.flushes
            status = client.request(method, "/flush_cache", headers=headers).status_code
            assert (status, core.flushes - flush_count) == ((200, 1) if is_allowed else (403, 0)), headers


def test_desktop_application_can_generate_without_a_key(scripted):
    url, _ = scripted()
    for content_type, expected in ("Application/JSON; charset=utf-8", 200), ("text/plain; application/json", 403):
        headers = {"Origin": "tauri://localhost", "Content-Type": content_type}
        assert httpx.post(f"{url}/generate", content='{"text": "a"}', headers=headers).status_code == expected


def test_stored_password_does_not_admit_another_site(scripted):
    url, core = scripted(api_key="key")
    with httpx.Client(base_url=url, headers=CROSS_SITE, auth=("", "key")) as client:
        for method, path in [(method, route.path) for route in core.app.routes for method in route.methods]:
            has_effect = method in ("POST", "PUT") or path in ("/flush_cache", "/health_generate")
            assert (client.request(method, path).status_code == 403) == has_effect, (method, path)
        assert "<title>Forerun" in client.get("/", headers={"Sec-Fetch-Mode": "navigate"}).text
    assert core.jobs == []


def test_front_refuses_before_it_contacts_a_replica():
    async def send_requests():
        transport = httpx.ASGITransport(make_front(None, None, Keys(), HostPolicy.from_settings({})))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            for headers in (CROSS_SITE, {"Host": "other.example"}):
                assert (await client.get("/flush_cache", headers=headers)).status_code == 403

    asyncio.run(send_requests())


def test_allowed_hosts_setting_takes_only_names():
    for value in ("A.example, b", ["a.example", "b"]):
        assert check_given({"model_path": "m", "allowed_hosts": value})["allowed_hosts"] == ("a.example", "b")
    for value in ("http://a.example", "a.example:80", "*.example", "a,"):
        with pytest.raises(LaunchError, match="without a scheme or port"):
            check_given({"model_path": "m", "allowed_hosts": value})
