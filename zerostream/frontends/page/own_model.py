"""The page, for your own model: the switches, the receipt, Compare, Ablate and the API."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from zerostream.core.parameters import describe
from zerostream.frontends.page.gpu_call import events, relay
from zerostream.frontends.page.page import launch
from zerostream.frontends.page.tab import Fields, Tab
from zerostream.frontends.page.tabs import TABS
from zerostream.serving.catalogue import Catalogue
from zerostream.serving.packages import open_store
from zerostream.serving.precompile import precompile, prepare_to_fork
from zerostream.serving.service import Service
from zerostream.workloads.own_model import MEDIA, OwnChunk, OwnModel


class OwnTab(Tab):
    title, verb, script = "Your model", "Run", "own_model.js"
    output_html = '<div class="zs-reply" data-empty="The output appears here."></div>'
    workload: OwnModel

    def form(self) -> Fields:
        kinds: dict[type, Callable[..., Any]] = {
            str: partial(gr.Textbox, lines=3),
            int: partial(gr.Number, precision=0),
            float: gr.Number,
            bool: gr.Checkbox,
            Path: gr.File,
        }
        parameters: Any = self.workload.parameters
        *inputs, _ = describe(parameters)
        fields = {
            each.name: kinds[each.type](
                str(each.default) if isinstance(each.default, Path) else each.default, label=each.what.capitalize()
            )
            for each in inputs
        }
        return {**fields, "seed": self.seed_field()}

    def payload(self, chunks: Sequence[OwnChunk]) -> dict[str, Any]:
        return {"text": self.workload.join(chunks)}

    def show(self, output: str) -> str:
        shown = escape(output)
        if output.startswith(MEDIA[0]):  # outside the box for text, which would crop it
            return f'<img alt="The output" style="max-width: 100%" src="{shown}">'
        if output.startswith(MEDIA[1]):
            shown = f'<audio controls src="{shown}"></audio>'
        return f'<div class="zs-reply">{shown}</div>'


def launch_model(
    model: Any,
    run: Callable[..., Any],
    *,
    gpu: Callable[..., Any] | None = None,
    seconds: float = 60,
    **options: Any,
) -> gr.Blocks:
    """Serve a page that calls `run(model, ...)`, with a field for each further argument of `run`.

    `model` may be a pipeline. `run` returns text, a PIL image or `(rate, samples)`, or yields such pieces. It must use
    the model that it is given, which is on the GPU if there is one. On ZeroGPU, pass `gpu=spaces.GPU`, and the
    `seconds` that a call may take. `options` go to Gradio's `launch`.
    """
    workload = OwnModel(model, run, seconds)
    workloads = {workload.name: workload}
    zero_gpu = os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")
    # No visitor's quota pays for a compile.
    service = Service(workloads, str(workload.dtype).removeprefix("torch."), open_store(compile=not zero_gpu))
    TABS[workload.name] = OwnTab
    if gpu is None or not zero_gpu:
        return launch(Catalogue(dict(workloads)), service, **options)

    @gpu(duration=service.gpu_seconds)
    def on_gpu(job: Any) -> Iterator[Any]:
        yield from relay(service, job)

    if os.environ.get("ZEROSTREAM_COMPILE"):
        precompile(workloads, partial(events, on_gpu))
    prepare_to_fork()
    return launch(Catalogue(dict(workloads)), on_gpu, **options)
