import re

import pytest

from optim import Options
from tests.helpers import ROOT
from zerostream.compare.recorded import recorded

pytest.importorskip("pydantic")


def test_the_docs_hold_the_committed_results():
    from benchmarks.publish import pages

    stale = [path.name for path, content in pages().items() if path.read_text("utf-8") != content]
    assert stale == [], "run python -m benchmarks.publish"


def test_every_generated_section_stands_once():
    from benchmarks.publish import MARKED, SECTIONS, pages

    assert sorted(name for content in pages().values() for name in MARKED.findall(content)) == sorted(SECTIONS)


@pytest.mark.parametrize(("name", "count"), [("speech", 32), ("text", 16), ("video", 16)])
def test_every_combination_is_recorded_from_a_gpu_on_which_it_engaged(name, count):
    report = recorded()[name]
    assert len({arm.switches for arm in report.arms}) == count
    assert all(arm.engaged == Options.parse(arm.switches).names for arm in report.arms)
    assert "H100" in report.context.device


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    links = [
        (page.parent / file if file else page, anchor)
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    ]
    assert len(links) > 10
    assert [(to, anchor) for to, anchor in links if not to.exists() or (anchor and anchor not in anchors(to))] == []
