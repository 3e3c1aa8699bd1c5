"""The Stream panel: switches, the live output and the receipt."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import permutations
from typing import Any

import gradio as gr

from optim import CHOICES
from zerostream.core.requests import Request
from zerostream.frontends.page import panel
from zerostream.frontends.page.gpu_call import Gpu
from zerostream.frontends.page.runs import Message
from zerostream.frontends.page.streaming import as_messages
from zerostream.frontends.page.tab import Fields, Tab, asset
from zerostream.frontends.page.views import gpu_only, receipt_html
from zerostream.serving.remote import as_service
from zerostream.serving.runner import default_options

EXPLANATIONS = {
    "aoti": "Compiles one block ahead of time; every layer runs it.",
    "fp8": "Runs the layers' linears in 8 bits: half the bytes to move.",
    "int8": "In place of fp8: closer to the original, and for cards without FP8.",
    "fusion": "Folds each residual add and norm into its neighbours' kernels.",
    "steady_graph": "Replays each fixed-shape step as one CUDA graph.",
    "predictor_graph": "Replays the 15-step codebook loop as one CUDA graph.",
    "fp8_activations": "With fp8, the layers' inputs are in 8 bits too. Compare shows its error.",
    "fp8_attention": "Runs self-attention in 8 bits too. Compare shows its error.",
}


def build(tab: Tab, fields: Fields, gpu: Gpu) -> None:
    workload = tab.workload
    service = as_service(gpu, {workload.name: workload})
    # The tab's script has a scope of its own, so that it may use any names.
    output = f"const output = (() => {{\n{asset(tab.script)}\n;return output;\n}})();\n"
    live = panel.component(
        f"{workload.name}-live",
        tab.verb,
        asset("live.html").replace("<!-- output -->", tab.output_html),
        asset("outputs.js") + output + asset("live.js"),
        workload=workload.name,
        step_name=workload.step_name,
        step_seconds=workload.step_seconds or 0,
        autoplay=workload.weights != "seeded",
    )
    switches = _switches(tab)
    gr.HTML(f'<div id="{workload.name}-receipt"></div>', apply_default_css=False)

    def tell(request: Request, events: Iterator[Any]) -> Iterator[Message]:
        for message in as_messages(events, tab, tab.page_payload, asdict):
            if receipt := message.get("receipt"):
                message |= {"html": receipt_html(receipt), "settled": tab.settled(request, receipt)}
            yield message

    def plan(values: panel.Values) -> panel.RunPlan:
        request = tab.request(tab.form_values(fields, values))
        options = panel.switches(name for name, box in switches.items() if values[box])
        job = service.job(workload.name, request, options)
        return panel.RunPlan(job, partial(tell, request), tab.whole_file, tab.steerable(request))

    panel.wire(live, {**fields, **{f"switch {name}": box for name, box in switches.items()}}, {}, service, plan)


def _switches(tab: Tab) -> dict[str, gr.Checkbox]:
    chosen, inapplicable = tab.presets.use or default_options(tab.workload), tab.workload.inapplicable
    said = {name: f"{EXPLANATIONS[name]} {why}" for name, why in tab.workload.off_by_default.items()}
    said |= {
        name: f"{EXPLANATIONS[name]} This server has no GPU, so it cannot engage." for name in gpu_only(tab.workload)
    }
    said |= {name: f"It {why}." for name, why in inapplicable.items()}
    with gr.Row(elem_classes="zs-switches"):
        boxes = {
            name: gr.Checkbox(
                getattr(chosen, name) and name not in inapplicable,
                label=name,
                info=said.get(name, EXPLANATIONS[name]),
                interactive=name not in inapplicable,
            )
            for name in (*CHOICES, *tab.workload.extras)
        }
    for one, other in permutations([boxes["fp8"], boxes["int8"]]):
        one.input(None, [one, other], other, js="(one, other) => other && !one", api_visibility="private")
    return boxes
