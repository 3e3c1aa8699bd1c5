"""The Stream panel: switches, the live output and the receipt."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gradio as gr

from optim import SWITCHES, Options
from zerostream.frontends.page.gpu_call import GpuCall, checking
from zerostream.frontends.page.streaming import Backlog, messages
from zerostream.frontends.page.tab import Fields, Tab, asset
from zerostream.frontends.page.views import receipt_html
from zerostream.serving.jobs import Stream
from zerostream.serving.runner import default_options

EXPLANATIONS = {
    "aoti": "Compiles one block ahead of time; every layer runs it.",
    "fp8": "Runs the layers' linears in 8 bits: half the bytes to move.",
    "fusion": "Folds each residual add and norm into its neighbours' kernels.",
    "steady_graph": "Replays each fixed-shape step as one CUDA graph.",
    "predictor_graph": "Replays the 15-step codebook loop as one CUDA graph.",
}


def build(tab: Tab, fields: Fields, gpu: GpuCall) -> None:
    workload = tab.workload
    with gr.Row():
        start = gr.Button(tab.verb, variant="primary", scale=3)
        stop = gr.Button("Stop", scale=1)
    live = gr.HTML(
        {},
        html_template=asset("live.html").replace("<!-- output -->", tab.output_html),
        js_on_load=asset(tab.script) + asset("live.js"),
        elem_id=f"{workload.name}-live",
        apply_default_css=False,
        step_name=workload.step_name,
        step_seconds=workload.step_seconds or 0,
        autoplay=workload.weights == "trained",
    )
    switches = _switches(tab)
    receipt = gr.HTML(elem_id=f"{workload.name}-receipt", apply_default_css=False)

    def run(values: dict[Any, Any]) -> Iterator[tuple[dict[str, Any], Any]]:
        with checking():
            request = tab.request({name: values[field] for name, field in fields.items()})
        options = Options(**{name: bool(values[box]) for name, box in switches.items()})
        backlog = Backlog()
        yield backlog.add({"type": "status", "message": "Waiting for the GPU…"}), ""
        for message in messages(tab, gpu, Stream(workload.name, request, options)):
            yield backlog.add(message), receipt_html(message["receipt"]) if message["type"] == "receipt" else ""

    def tell(event: str) -> str:
        return f"() => document.querySelector('#{live.elem_id} .zs-live').dispatchEvent(new Event('{event}'))"

    inputs: set[Any] = {*fields.values(), *switches.values()}
    running = start.click(run, inputs, [live, receipt], api_visibility="private", show_progress="hidden")
    running.failure(None, js=tell("zs-failed"), api_visibility="private")
    stop.click(None, js=tell("zs-stop"), cancels=[running], api_visibility="private")


def _switches(tab: Tab) -> dict[str, gr.Checkbox]:
    chosen, inapplicable = tab.presets.use or default_options(tab.workload), tab.workload.inapplicable
    said = {name: f"{EXPLANATIONS[name]} {why}" for name, why in tab.workload.off_by_default.items()}
    said |= {name: f"It {why}." for name, why in inapplicable.items()}
    with gr.Row(elem_classes="zs-switches"):
        return {
            name: gr.Checkbox(
                getattr(chosen, name) and name not in inapplicable,
                label=name,
                info=said.get(name, EXPLANATIONS[name]),
                interactive=name not in inapplicable,
            )
            for name in SWITCHES
        }
