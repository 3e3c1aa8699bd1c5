"""The Results tab: recorded and saved reports. It never touches the GPU."""

from __future__ import annotations

import gradio as gr

from zerostream.compare import report
from zerostream.compare.recorded import recorded
from zerostream.compare.tables import model_name
from zerostream.frontends.page import refusals
from zerostream.frontends.page.views import report_html


def build() -> None:
    reports = recorded()

    def label(name: str) -> str:
        context = reports[name].context
        return f"{context.workload.title()}: {model_name(context.workload, context.model)} on {context.device}"

    def show_recorded(name: str | None) -> str:
        return report_html(reports[name], "Recorded, not live") if name in reports else ""

    def show_saved(path: str) -> tuple[None, str]:
        return None, report_html(report.load(path), "From a file, not live")

    first = next(iter(reports), None)
    with gr.Row(elem_classes="zs-choice"):
        info = "Measured earlier, on full-size random weights. Looking at them costs no GPU quota."
        choices = [(label(name), name) for name in reports]
        choice = gr.Radio(choices, value=first, label="Recorded results", info=info, scale=5)
        upload = gr.UploadButton("Open a saved report", size="md", scale=1)
    alert = refusals.alert()
    shown = gr.HTML(show_recorded(first), apply_default_css=False, elem_id="results")
    refusals.listen(
        choice.input, show_recorded, choice, [shown], alert, show_progress="hidden", trigger_mode="always_last"
    )
    refusals.listen(upload.upload, show_saved, upload, [choice, shown], alert, show_progress="hidden")
