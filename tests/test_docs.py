"""The manual's links lead somewhere, and the tests that it names exist."""

import re
from pathlib import Path

import pytest

from gateway import __version__
from gateway.gate.commands import Command
from gateway.model.reasons import Dead
from gateway.tools.catalog import TOOLS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        yield (page.parent / target).resolve() if target else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = [
        link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


def test_each_promise_names_tests_that_exist():
    promises = re.findall(r"- Tests:((?:\s+`\w+`,?)*)", (ROOT / "docs/reliability.md").read_text())
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    named = [re.findall(r"`(\w+)`", tests) for tests in promises]
    assert len(named) == 10
    assert all(named)
    assert [name for names in named for name in names if f"def test_{name}(" not in source] == []


def test_the_changelog_and_the_chart_name_this_version():
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == __version__
    chart = (ROOT / "deploy/helm/buzz-gateway/Chart.yaml").read_text()
    assert re.findall(r"^(?:version|appVersion): (.*)", chart, re.MULTILINE) == [__version__] * 2


@pytest.mark.parametrize(
    ("page", "names"),
    [("operations.md", Dead), ("chat.md", Command), ("reference/tools.md", TOOLS)],
    ids=["dead letters", "chat commands", "chat tools"],
)
def test_a_table_lists_every_name(page, names):
    first_cells = re.findall(r"^\|([^|]*)", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    assert set(names) - set(re.findall(r"`!?(\w+)", " ".join(first_cells))) == set()
