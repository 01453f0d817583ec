"""The manual's links lead somewhere, its commands parse, and its example drafter works as a package of its own."""

import re
import shlex
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest

from forerun.config import flags
from tests import tiny
from tests.engine.driving import job, start, together

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """Those that stand on lines of their own. A quoted argument may span lines."""
    text = page.read_text().replace("\\\n", " ")
    found = re.findall(r"^(?: {4}|\$ )?(?:\S*/)?forerun ((?:[^'#\n]|'[^']*')+)", text, re.MULTILINE)
    return [shlex.split(line.replace(" ...", "")) for line in found]


@each_page
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [it for it in targets if not it[0].exists() or (it[1] and it[1] not in anchors(it[0]))] == []


def test_commands_parse(monkeypatch):
    class Parsed(Exception):
        pass

    def only_parse(parser, argv):
        flags.parse(parser, argv)
        raise Parsed

    monkeypatch.setattr(flags, "read_yaml", lambda path: {})
    lines = [line for page in PAGES for line in commands(page)]
    assert {line[0] for line in lines} == {"serve", "chat", "bench", "train", "check", "config"}
    for command, *arguments in lines:
        module = import_module(f"forerun.cli.{command}")
        monkeypatch.setattr(module, "parse", only_parse)
        with pytest.raises(Parsed):
            module.run(arguments)


def test_the_example_drafter_loads_through_its_entry_point(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "architecture.md").read_text()
    code, declaration = (re.search(f"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "toml"))
    (tmp_path / "my_package.py").write_text(code)
    (info := tmp_path / "my_package-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: my-package\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(declaration.replace("project.entry-points.", "").replace('"', ""))
    monkeypatch.syspath_prepend(tmp_path)

    tiny.save_model(tmp_path / "model")
    with closing(start(tmp_path / "model", "cpu", speculative_algorithm="echo", speculative_adaptive=False)) as core:
        (answer,) = together(core, [job(0, [1, 2, 3], 13, logit_bias=[(9, 100.0)])])
    assert answer.tokens == [9] * 13
    assert answer.runs == [4, 4, 4]
