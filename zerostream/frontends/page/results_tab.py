"""The Results tab: recorded and saved reports. It never touches the GPU."""

from __future__ import annotations

import gradio as gr

from zerostream.compare import Ablation, Comparison, report
from zerostream.compare.recorded import recorded
from zerostream.compare.tables import model_name
from zerostream.frontends.page import refusals
from zerostream.frontends.page.views import report_html


def _label(shown: Comparison | Ablation) -> str:
    context = shown.context
    model = model_name(context.workload, context.model)
    arms = f" ({shown.arms[1].switches} against {shown.arms[0].switches})" if isinstance(shown, Comparison) else ""
    return f"{context.workload.title()} {shown.kind}: {model} on {context.device}{arms}"


def build() -> None:
    found = [each for kind in ("ablation", "comparison") for each in recorded(kind).values()]
    # A comparison of an arm with itself checks the method, and decides nothing.
    reports = {_label(each): each for each in found if len({arm.switches for arm in each.arms}) > 1}

    def show_recorded(name: str | None) -> str:
        return report_html(reports[name], "Recorded, not live") if name in reports else ""

    def show_saved(path: str) -> tuple[None, str]:
        return None, report_html(report.load(path), "From a file, not live")

    first = next(iter(reports), None)
    with gr.Row(elem_classes="zs-choice"):
        info = "Measured earlier, on full-size random weights. Looking at them costs no GPU quota."
        choice = gr.Radio(sorted(reports), value=first, label="Recorded results", info=info, scale=5, min_width=300)
        upload = gr.UploadButton("Open a saved report", size="md", scale=1)
    alert = refusals.alert()
    shown = gr.HTML(show_recorded(first), apply_default_css=False, elem_id="results")
    refusals.listen(
        choice.input, show_recorded, choice, [shown], alert, show_progress="hidden", trigger_mode="always_last"
    )
    refusals.listen(upload.upload, show_saved, upload, [choice, shown], alert, show_progress="hidden")
