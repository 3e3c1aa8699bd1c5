"""The Compare and Ablate panels."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator
from typing import Any

import gradio as gr

from optim import SWITCHES, Options
from zerostream.compare import Ablate, Ablation, Compare, Comparison, Outputs
from zerostream.compare.budget import DEFAULT_SECONDS
from zerostream.compare.jobs import applicable
from zerostream.compare.tables import markdown
from zerostream.core.events import Status
from zerostream.core.requests import Request
from zerostream.frontends.page import views
from zerostream.frontends.page.files import served
from zerostream.frontends.page.gpu_call import GpuCall, checking, events
from zerostream.frontends.page.tab import Fields, Tab

MAX_BUDGET = 120


def build_compare(tab: Tab, fields: Fields, gpu: GpuCall) -> None:
    names = _applicable_names(tab)
    a = gr.CheckboxGroup(names, value=[], label="A")
    b = gr.CheckboxGroup(names, value=names, label="B")
    with gr.Row():
        budget = _budget()
        blind = gr.Checkbox(label="Blind", info="Shuffle the two outputs and hide the figures until you ask.")
        how = tab.workload.intelligibility
        scored = gr.Checkbox(label="Intelligibility", info=how, visible=how is not None)

    def job(request: Request, values: dict[Any, Any]) -> Compare:
        return Compare(
            tab.workload.name,
            request,
            Options.parse(values[a]),
            Options.parse(values[b]),
            values[budget],
            bool(values[scored]),
        )

    def render(report: Any, outputs: Outputs, values: dict[Any, Any]) -> str:
        shown = {"A": tab.show(outputs.a), "B": tab.show(outputs.b)}
        if not values[blind]:
            return views.report_html(report, "Live", views.outputs_html(shown))
        order = ["A", "B"] if secrets.randbits(1) else ["B", "A"]
        hidden = views.outputs_html({f"Sample {number}": shown[arm] for number, arm in enumerate(order, 1)})
        return hidden + views.reveal_html(order, views.report_html(report, "Live"))

    _wire("Compare", tab, fields, gpu, {a, b, budget, blind, scored}, job, render)


def build_ablate(tab: Tab, fields: Fields, gpu: GpuCall) -> None:
    names = _applicable_names(tab)
    switches = gr.CheckboxGroup(
        names, value=names, label="Switches", info="Each is added alone, and removed from the rest."
    )
    budget = _budget()

    def job(request: Request, values: dict[Any, Any]) -> Ablate:
        chosen = applicable(Options.parse(values[switches]), tab.workload)
        return Ablate(tab.workload.name, request, chosen, budget=values[budget])

    _wire("Ablate", tab, fields, gpu, {switches, budget}, job, lambda report, *_: views.report_html(report, "Live"))


def downloads(report: Comparison | Ablation | None) -> tuple[gr.DownloadButton, gr.DownloadButton]:
    """The buttons for a report's JSON and Markdown: to lay out, or as an update."""
    files: tuple[str | None, ...] = (None, None)
    if report:
        files = (
            served(report.dumps().encode(), f"{report.kind}.json"),
            served(markdown(report).encode(), f"{report.kind}.md"),
        )
    return (
        gr.DownloadButton("Download JSON", files[0], visible=report is not None, size="sm"),
        gr.DownloadButton("Download Markdown", files[1], visible=report is not None, size="sm"),
    )


def _wire(
    verb: str,
    tab: Tab,
    fields: Fields,
    gpu: GpuCall,
    controls: set[Any],
    make_job: Callable[[Request, dict[Any, Any]], Compare | Ablate],
    render: Callable[[Any, Any, dict[Any, Any]], str],
) -> None:
    with gr.Row():
        start = gr.Button(f"Run {'comparison' if verb == 'Compare' else 'ablation'}", variant="primary", scale=3)
        stop = gr.Button("Stop", scale=1)
    progress = gr.HTML(apply_default_css=False, elem_id=f"{tab.workload.name}-{verb.lower()}-progress")
    result = gr.HTML(apply_default_css=False, elem_id=f"{tab.workload.name}-{verb.lower()}")
    with gr.Row():
        buttons = downloads(None)

    def run(values: dict[Any, Any]) -> Iterator[tuple[Any, ...]]:
        with checking():
            job = make_job(tab.request({name: values[field] for name, field in fields.items()}), values)
        yield views.progress_html(Status("Waiting for the GPU…")), "", *downloads(None)
        outputs, shown, report = None, "", None
        for event in events(gpu, job):
            if isinstance(event, Status):
                yield views.progress_html(event), shown, gr.skip(), gr.skip()
            elif isinstance(event, Outputs):
                outputs = event
            else:
                report, shown = event, render(event, outputs, values)
        yield "", shown, *downloads(report)

    inputs = {*fields.values(), *controls}
    running = start.click(run, inputs, [progress, result, *buttons], api_visibility="private", show_progress="hidden")
    running.failure(lambda: "", None, progress, api_visibility="private", show_progress="hidden")
    stop.click(lambda: "", None, progress, cancels=[running], api_visibility="private", show_progress="hidden")


def _applicable_names(tab: Tab) -> list[str]:
    return [name for name in SWITCHES if name not in tab.workload.inapplicable]


def _budget() -> gr.Slider:
    info = "Runs are shortened to fit. A one-off compile comes on top."
    return gr.Slider(5, MAX_BUDGET, DEFAULT_SECONDS, step=1, label="Budget in seconds", info=info)
