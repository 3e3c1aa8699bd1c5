"""Receipts and reports as HTML. Every string from a run or a file is escaped here."""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import Any

import torch

from optim import Options
from optim.measure.report import snippet
from zerostream.compare import Ablation, Comparison, charts
from zerostream.compare.tables import (
    CPU_CAVEAT,
    Table,
    basis,
    decision,
    duration,
    headline,
    markdown,
    model_name,
    notes,
    provenance,
    tables,
)
from zerostream.core.workload import Workload

PHONE_CHART = 360


def receipt_html(receipt: Mapping[str, Any]) -> str:
    chips = [f'<span class="zs-chip zs-ship">✓ {escape(name)}</span>' for name in receipt["engaged"]]
    chips += [f'<span class="zs-chip zs-skip">✕ {escape(name)}</span>' for name in receipt["skipped"]]
    setup = ", ".join(f"{kind} {duration(ms)}" for kind, ms in receipt["setup"].items()) or "none"
    facts = (
        f"{model_name(receipt['workload'], receipt['model'])} · {receipt['weights']} weights · "
        f"{receipt['device']} · {receipt['dtype']} · seed {receipt['seed']} · stop: {receipt['stop_reason']} · "
        f"set-up: {setup}"
    )
    remarks = [*(f"{name} was skipped: {why}." for name, why in receipt["skipped"].items()), *receipt["notes"]]
    remarks += receipt.get("components", ())
    timeline = f"<h3>Timeline</h3><pre>{escape(receipt['timeline'])}</pre>" if receipt.get("timeline") else ""
    return (
        f'<section class="zs-card zs-receipt"><h3>Receipt</h3><p>{"".join(chips) or "No switches: the baseline."}</p>'
        f'<p class="zs-quiet">{escape(facts)}</p>{_list(remarks)}{timeline}{_folded("JSON", _json(receipt))}</section>'
    )


def report_html(report: Comparison | Ablation, origin: str, outputs: str = "", unfold: bool = False) -> str:
    """`origin` says whether the figures are live. `outputs` is HTML."""
    main, *others = (_table(table, unfold) for table in tables(report))
    if isinstance(report, Comparison):
        body = [outputs, main, "<h3>When the chunks arrived</h3>", _chart(charts.arrivals, report), *others]
        body += [_folded("Receipt A", _json(report.a)), _folded("Receipt B", _json(report.b))]
    else:
        winning = snippet(Options.parse(report.winner), report.context.workload)
        code = f"<h3>The winning set, on your own model</h3><pre>{escape(winning)}</pre>"
        body = [_chart(charts.effects, report), main, code, *others]
    return (
        f'<section class="zs-card zs-report"><h2>{escape(headline(report))}</h2>'
        f'<p class="zs-decision">{escape(decision(report))} {escape(basis(report))}</p>'
        f'<p class="zs-quiet"><span class="zs-chip">{escape(origin)}</span>{escape(provenance(report.context))}</p>'
        f"{''.join(body)}{_list(notes(report))}{_downloads(report)}</section>"
    )


def outputs_html(shown: Mapping[str, str], remarks: Iterable[str] = ()) -> str:
    figures = (f"<figure><figcaption>{escape(label)}</figcaption>{html}</figure>" for label, html in shown.items())
    return f'<div class="zs-outputs">{"".join(figures)}</div>{_list(remarks)}'


def reveal_html(order: Sequence[str], report: str) -> str:
    return f'<p class="zs-revealed" tabindex="-1">Sample 1 is {order[0]}, and sample 2 is {order[1]}.</p>{report}'


def gpu_only(workload: Workload) -> list[str]:
    """The switches that cannot engage here, for want of a GPU."""
    graphs = () if torch.cuda.is_available() else ("steady_graph", "predictor_graph")
    return [name for name in graphs if name not in workload.inapplicable]


def cpu_html(workload: Workload) -> str:
    """What to know before a comparison where there is no GPU."""
    if torch.cuda.is_available():
        return ""
    unable = f", so {' and '.join(names)} cannot engage" if (names := gpu_only(workload)) else ""
    return f'<p class="zs-quiet zs-cpu"><b>This server has no GPU{unable}.</b> {escape(CPU_CAVEAT)}</p>'


def notice_html(cause: str | None) -> str:
    why = f"{escape(cause)} " if cause else ""
    noise = "The weights are random: the speed is real, the output is noise."
    return f'<p class="zs-notice"><b>Timing only.</b> {why}{noise}</p>'


def _chart(draw: Callable[..., str], report: Comparison | Ablation) -> str:
    """Twice, since a chart that is shrunk to fit a phone cannot be read."""
    return f'<div class="zs-wide">{draw(report)}</div><div class="zs-narrow">{draw(report, PHONE_CHART)}</div>'


def _downloads(report: Comparison | Ablation) -> str:
    """The files are in the links themselves, so they need neither the server's disk nor a connection."""
    files = {
        "JSON": ("json", "application/json", report.dumps()),
        "Markdown": ("md", "text/markdown", markdown(report)),
    }
    links = (
        f'<a class="zs-download" download="{report.kind}.{suffix}" '
        f'href="data:{kind};base64,{b64encode(text.encode()).decode()}">Download {name}</a>'
        for name, (suffix, kind, text) in files.items()
    )
    return f'<p class="zs-downloads">{"".join(links)}</p>'


def _table(table: Table, unfold: bool) -> str:
    def cell(text: str, column: str) -> str:
        verdict = text in ("ship", "skip", "inconclusive")
        content = f'<span class="zs-chip zs-{text}">{text}</span>' if verdict else escape(text)
        return f'<td data-column="{escape(column)}">{content}</td>'

    head = "".join(f"<th>{escape(text)}</th>" for text in table.header)
    rows = "".join(f"<tr>{''.join(map(cell, row, table.header))}</tr>" for row in table.rows)
    stacked = " zs-stacked" * (len(table.header) > 5)  # on a phone, each row is a card
    html = f'<div class="zs-scroll{stacked}"><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>'
    return _folded(table.title, html, unfold) if table.detail else f"<h3>{escape(table.title)}</h3>{html}"


def _folded(title: str, html: str, unfold: bool = False) -> str:
    return f'<details class="zs-fold"{" open" if unfold else ""}><summary>{escape(title)}</summary>{html}</details>'


def _json(content: Mapping[str, Any]) -> str:
    return f"<pre>{escape(json.dumps(content, indent=1, ensure_ascii=False))}</pre>"


def _list(lines: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f'<ul class="zs-notes">{items}</ul>' if items else ""
