"""The playground in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.scripted import TOKENIZER, eventually, ids
from tests.tiny import END

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
HTML = '<img src=x onerror="document.title=1"><script>document.title=1</script><b>é&amp;'

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="the playground's test needs chromium on PATH")


def test_a_chat_its_colours_and_the_comparison(scripted):
    url, core = scripted(served_model_name="<i>model</i>", api_key="key")
    tokens = ids(HTML)
    core.runs = [tokens[:1], tokens[1:40], tokens[40:], [END]]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM) as browser:
        page = browser.new_page(http_credentials={"username": "", "password": "key"})
        requests, problems = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(url)
        expect(page.locator("#model")).to_have_text("<i>model</i>")

        def send(text):
            page.fill("#prompt", text)
            page.press("#prompt", "Enter")
            return page.locator(".turn").last

        turn = send("<u>Hi</u>")
        expect(turn.locator(".compare")).to_be_visible()
        assert turn.locator(".answer").text_content() == HTML
        assert turn.locator(".question").text_content() == "<u>Hi</u>"
        assert turn.locator(".answer .guess[title='Guessed by lookup']").count() == len(tokens) - 3
        expect(turn.locator(".per-step")).to_have_text(f"{len(tokens) / 3:.2f}")
        expect(page.locator("#legend")).to_contain_text("lookup")

        core.runs = [*([token] for token in tokens), [END]]
        turn.locator(".compare").click()
        expect(turn.locator(".verdict")).to_contain_text(f"The same {len(tokens) + 1} tokens")
        first, second = core.jobs
        assert (first.prompt, first.sampling) == (second.prompt, second.sampling)
        assert (first.speculate, second.speculate) == (True, False)
        assert float(turn.locator(".speed").last.text_content()) > 0

        turn = send("Again")
        expect(turn.locator(".compare")).to_be_visible()
        assert HTML in TOKENIZER.decode(core.jobs[-1].prompt)
        core.runs = [ids("other"), [END]]
        turn.locator(".compare").click()
        expect(turn.locator(".verdict")).to_contain_text("The tokens differ")

        expect(send("a" * 600).locator(".error")).to_contain_text("context length is 512")
        page.click("#clear")
        core.runs = [ids("a")]
        expect(send("Go on").locator(".answer")).to_have_text("a")
        page.click("#stop")
        eventually(lambda: core.idle)

        assert page.locator("img, b, i, u, body script").count() == 0 and page.title() == "Forerun"
        assert problems == [] and all(request.startswith(url) for request in requests)
