"""The Compare and Ablate panels."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import gradio as gr

from optim import CHOICES, SWITCHES
from optim.measure.budget import DEFAULT_SECONDS
from zerostream.compare import Ablate, Ablation, Compare, Comparison, Outputs
from zerostream.compare.jobs import applicable
from zerostream.compare.tables import cut_short
from zerostream.core.events import Status
from zerostream.core.requests import Request
from zerostream.frontends.page import panel, views
from zerostream.frontends.page.gpu_call import Gpu
from zerostream.frontends.page.panel import Values
from zerostream.frontends.page.tab import Fields, Tab, asset
from zerostream.serving.remote import as_service
from zerostream.workloads.batch import WIDTH
from zerostream.workloads.paths import has_paths

MAX_BUDGET = 120
ONE_FORMAT = """(names) => {
  const formats = names.filter((name) => name === "fp8" || name === "int8");
  return [names.filter((name) => formats.length < 2 || name !== formats[0])];
}"""


def build_compare(tab: Tab, fields: Fields, gpu: Gpu) -> None:
    a = _switches(tab, [], label="A", elem_classes="zs-arm")
    b = _switches(tab, SWITCHES, label="B", elem_classes="zs-arm")
    with gr.Row():
        budget, streams = _budget(), _streams(tab)
    with gr.Row():
        blind = gr.Checkbox(label="Blind", info="Shuffle the two outputs and hide the figures until you ask.")
        how = tab.workload.intelligibility
        scored = gr.Checkbox(label="Intelligibility", info=how, visible=how is not None)

    def job(request: Request, values: Values) -> Compare:
        return Compare(
            tab.workload.name,
            request,
            panel.switches(values[a]),
            panel.switches(values[b]),
            values[budget],
            bool(values[scored]),
            int(values[streams]),
        )

    def render(report: Any, outputs: Outputs, values: Values) -> dict[str, str]:
        shown = {"A": tab.show(outputs.a), "B": tab.show(outputs.b)}
        cut = cut_short(report)
        if not values[blind]:
            return {"html": views.report_html(report, "Live", views.outputs_html(shown, cut))}
        order = ["A", "B"] if secrets.randbits(1) else ["B", "A"]
        hidden = views.outputs_html({f"Sample {number}": shown[arm] for number, arm in enumerate(order, 1)}, cut)
        return {"html": hidden, "withheld": views.reveal_html(order, views.report_html(report, "Live"))}

    controls = {"arm A": a, "arm B": b, "budget": budget, "streams": streams, "blind": blind, "scored": scored}
    _wire("compare", tab, fields, gpu, controls, job, render)


def build_ablate(tab: Tab, fields: Fields, gpu: Gpu) -> None:
    switches = _switches(tab, SWITCHES, label="Switches", info="Each is added alone, and removed from the rest.")
    with gr.Row():
        budget, streams = _budget(), _streams(tab)

    def job(request: Request, values: Values) -> Ablate:
        chosen = applicable(panel.switches(values[switches]), tab.workload)
        return Ablate(tab.workload.name, request, chosen, budget=values[budget], streams=int(values[streams]))

    def render(report: Any, *_: Any) -> dict[str, str]:
        return {"html": views.report_html(report, "Live")}

    _wire("ablate", tab, fields, gpu, {"switches": switches, "budget": budget, "streams": streams}, job, render)


def _wire(
    kind: str,
    tab: Tab,
    fields: Fields,
    gpu: Gpu,
    controls: Mapping[str, Any],
    make_job: Callable[[Request, Values], Compare | Ablate],
    render: Callable[[Any, Any, Values], dict[str, str]],
) -> None:
    if caveat := views.cpu_html(tab.workload):
        gr.HTML(caveat, apply_default_css=False)
    verb = f"Run {'comparison' if kind == 'compare' else 'ablation'}"
    shown = panel.component(f"{tab.workload.name}-{kind}", verb, asset("study.html"), asset("study.js"))

    def plan(values: Values) -> panel.RunPlan:
        def tell(events: Iterator[Any]) -> Iterator[dict[str, Any]]:
            outputs = None
            for event in events:
                if isinstance(event, Status):
                    yield {"type": "status", **asdict(event)}
                elif isinstance(event, Outputs):
                    outputs = event
                elif isinstance(event, Comparison | Ablation):
                    settled = {"seed": str(event.context.seed)}
                    yield {"type": "report", "settled": settled, **render(event, outputs, values)}

        return panel.RunPlan(make_job(tab.request(tab.form_values(fields, values)), values), tell)

    panel.wire(
        shown,
        {f"{kind} {name}": control for name, control in controls.items()},
        fields,
        as_service(gpu, {tab.workload.name: tab.workload}),
        plan,
    )


def _switches(tab: Tab, chosen: Sequence[str], **looks: Any) -> gr.CheckboxGroup:
    names = [name for name in (*CHOICES, *tab.workload.extras) if name not in tab.workload.inapplicable]
    # Nothing has been compiled ahead for a user's own model, so a first comparison would only wait.
    unticked = tab.workload.off_by_default if tab.workload.name == "model" else ()
    group = gr.CheckboxGroup(names, value=[name for name in names if name in chosen and name not in unticked], **looks)
    group.input(None, group, group, js=ONE_FORMAT, api_visibility="private")
    return group


def _streams(tab: Tab) -> gr.Slider:
    info = "Above one, they share a batch."
    return gr.Slider(
        1, WIDTH, 1, step=1, label="Streams at once", info=info, visible=has_paths(tab.workload.parameters)
    )


def _budget() -> gr.Slider:
    info = "A compile comes on top."
    return gr.Slider(5, MAX_BUDGET, DEFAULT_SECONDS, step=1, label="Budget in seconds", info=info)
