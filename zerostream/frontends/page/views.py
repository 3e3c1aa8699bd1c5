"""Receipts and reports as HTML. Every string from a run or a file is escaped here."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from optim import Options
from zerostream.compare import Ablation, Comparison, charts
from zerostream.compare.tables import Table, duration, headline, notes, provenance, tables
from zerostream.compare.verdicts import snippet
from zerostream.core.events import Status


def receipt_html(receipt: Mapping[str, Any]) -> str:
    chips = [f'<span class="zs-chip zs-ship">✓ {escape(name)}</span>' for name in receipt["engaged"]]
    chips += [f'<span class="zs-chip zs-skip">✕ {escape(name)}</span>' for name in receipt["skipped"]]
    setup = ", ".join(f"{kind} {duration(ms)}" for kind, ms in receipt["setup"].items()) or "none"
    facts = (
        f"{receipt['model']} · {receipt['weights']} weights · {receipt['device']} · {receipt['dtype']} · "
        f"seed {receipt['seed']} · stop: {receipt['stop_reason']} · set-up: {setup}"
    )
    remarks = [*(f"{name} was skipped: {why}." for name, why in receipt["skipped"].items()), *receipt["notes"]]
    return (
        f'<section class="zs-card zs-receipt"><h3>Receipt</h3><p>{"".join(chips) or "No switches: the baseline."}</p>'
        f'<p class="zs-quiet">{escape(facts)}</p>{_list(remarks)}{_folded("JSON", _json(receipt))}</section>'
    )


def report_html(report: Comparison | Ablation, origin: str, outputs: str = "", unfold: bool = False) -> str:
    """`origin` says whether the figures are live. `outputs` is HTML."""
    main, *others = (_table(table, unfold) for table in tables(report))
    if isinstance(report, Comparison):
        body = [outputs, main, "<h3>When the chunks arrived</h3>", charts.arrivals(report), *others]
        body += [_folded("Receipt A", _json(report.a)), _folded("Receipt B", _json(report.b))]
    else:
        winning = snippet(Options.parse(report.winner), report.context.workload)
        code = f"<h3>The winning set, on your own model</h3><pre>{escape(winning)}</pre>"
        body = [charts.effects(report), main, code, *others]
    return (
        f'<section class="zs-card zs-report"><h2>{escape(headline(report))}</h2>'
        f'<p class="zs-quiet"><span class="zs-chip">{escape(origin)}</span>{escape(provenance(report.context))}</p>'
        f"{''.join(body)}{_list(notes(report))}</section>"
    )


def outputs_html(shown: Mapping[str, str]) -> str:
    figures = (f"<figure><figcaption>{escape(label)}</figcaption>{html}</figure>" for label, html in shown.items())
    return f'<div class="zs-outputs">{"".join(figures)}</div>'


def reveal_html(order: Sequence[str], report: str) -> str:
    return _folded("Reveal which is which", f"<p>Sample 1 is {order[0]}, and sample 2 is {order[1]}.</p>{report}")


def progress_html(status: Status) -> str:
    done = "" if status.done is None else f' value="{status.done:.2f}"'
    return f'<p class="zs-progress" role="status"><progress{done}></progress>{escape(status.message)}</p>'


def notice_html(cause: str | None) -> str:
    why = f"{escape(cause)} " if cause else ""
    return (
        f'<p class="zs-notice"><b>Timing only.</b> {why}This tab runs the same architecture on seeded random weights: '
        "the speed is real, the output is noise.</p>"
    )


def _table(table: Table, unfold: bool) -> str:
    def cell(text: str) -> str:
        verdict = text in ("ship", "skip", "inconclusive")
        return f'<td><span class="zs-chip zs-{text}">{text}</span></td>' if verdict else f"<td>{escape(text)}</td>"

    head = "".join(f"<th>{escape(text)}</th>" for text in table.header)
    rows = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in table.rows)
    html = f'<div class="zs-scroll"><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>'
    return _folded(table.title, html, unfold) if table.detail else f"<h3>{escape(table.title)}</h3>{html}"


def _folded(title: str, html: str, unfold: bool = False) -> str:
    return f'<details class="zs-fold"{" open" if unfold else ""}><summary>{escape(title)}</summary>{html}</details>'


def _json(content: Mapping[str, Any]) -> str:
    return f"<pre>{escape(json.dumps(content, indent=1, ensure_ascii=False))}</pre>"


def _list(lines: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f'<ul class="zs-notes">{items}</ul>' if items else ""
