"""A script as HTML: who will say what. Every string from the document is escaped here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from html import escape

from tqdm import tqdm

from optim.measure.budget import plural
from zerostream.media.script import Script


def script_html(script: Script, cast: Mapping[str, object]) -> str:
    names: dict[str | None, str] = {None: "Narrator"}
    names |= {name: f"{name} ({voice})" for name, voice in cast.items()}
    shares = ", ".join(f"{names[who]} {count}" for who, count in Counter(line.speaker for line in script.lines).items())
    summary = f"{plural(len(script.lines), 'segment')}, about {tqdm.format_interval(script.seconds)}: {shares}."
    remarks = "".join(f'<p class="zs-quiet">{escape(remark)}</p>' for remark in (summary, *script.notes))
    lines = "".join(
        (f"<h4>{escape(line.chapter)}</h4>" if line.chapter else "")
        + f'<p dir="auto"><b>{escape(names[line.speaker])}:</b> {escape(line.text)}</p>'
        for line in script.lines
    )
    return f'{remarks}<div class="zs-script" tabindex="0" role="region" aria-label="Who says what">{lines}</div>'
