"""Write the committed results into the docs: `python -m benchmarks.publish`.

A page names a section as `<!-- NAME -->` and `<!-- /NAME -->`. The function of that name makes what lies between.
"""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks.load_chart import chart
from benchmarks.publish import listening, one_caller, race, serving
from benchmarks.publish.results import result
from zerostream.compare import Ablation, charts
from zerostream.compare.recorded import recorded

ROOT = Path(__file__).parents[2]
SECTIONS = {make.__name__: make for module in (race, one_caller, serving, listening) for make in module.SECTIONS}
MARKED = re.compile(r"<!-- (\w+) -->\n.*?<!-- /\1 -->", re.DOTALL)


def pages() -> dict[Path, str]:
    """What each generated or partly generated file should hold."""
    wanted = {
        path: MARKED.sub(
            lambda match: f"<!-- {match[1]} -->\n{SECTIONS[match[1]]()}\n<!-- /{match[1]} -->", path.read_text("utf-8")
        )
        for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
    }
    speech = recorded()["speech"]
    assert isinstance(speech, Ablation)
    drawn = {"ablation.svg": charts.effects(speech), "load.svg": chart(result("load")["rows"])}
    return wanted | {ROOT / "docs" / "images" / name: svg + "\n" for name, svg in drawn.items()}
