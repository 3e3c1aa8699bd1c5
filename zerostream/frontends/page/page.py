"""The whole page."""

from __future__ import annotations

from html import escape
from typing import Any

import gradio as gr

from zerostream.frontends.page import api, results_tab, stream_panel, study_panels
from zerostream.frontends.page.gpu_call import GpuCall
from zerostream.frontends.page.tab import Presets, Tab, asset
from zerostream.frontends.page.tabs import TABS
from zerostream.frontends.page.views import notice_html
from zerostream.serving.catalogue import Catalogue

HEADER = """<header class="zs-header"><h1>zerostream</h1>
<p>Open models, streamed from one GPU. Flip five optimisations, and measure what each is worth.</p></header>"""
THEME = gr.themes.Base(
    primary_hue="teal",
    neutral_hue="slate",
    font=["Inter", "ui-sans-serif", "system-ui", "sans-serif"],
    font_mono=["ui-monospace", "Consolas", "monospace"],
).set(
    button_primary_background_fill="*primary_700",
    button_primary_background_fill_hover="*primary_600",
    checkbox_border_color="*neutral_400",
    checkbox_border_color_dark="*neutral_500",
    block_info_text_color="*neutral_500",
    block_info_text_color_dark="*neutral_400",
)
HOUR = 3600


def build_page(catalogue: Catalogue, gpu: GpuCall, presets: Presets) -> gr.Blocks:
    workloads = catalogue.workloads
    tabs = {name: TABS[name](workload, presets, gpu) for name, workload in workloads.items()}
    opening = min(workloads, key=lambda name: workloads[name].weights != "trained")
    with gr.Blocks(title="zerostream", fill_width=True, analytics_enabled=False, delete_cache=(HOUR, HOUR)) as page:
        gr.HTML(HEADER, apply_default_css=False)
        with gr.Tabs(selected=opening):
            for name, tab in tabs.items():
                with gr.Tab(tab.title, id=name):
                    _build_tab(tab, gpu, catalogue.substitutions.get(name))
            with gr.Tab("Results", id="results"):
                results_tab.build()
        for tab in tabs.values():
            api.build(tab, gpu)
    return page.queue(max_size=32, default_concurrency_limit=8)


def _build_tab(tab: Tab, gpu: GpuCall, substitution: str | None) -> None:
    workload = tab.workload
    if workload.weights != "trained":
        gr.HTML(notice_html(substitution), apply_default_css=False)
    with gr.Row():
        with gr.Column(scale=2):
            fields = tab.form()
            gr.HTML(
                f'<p class="zs-quiet">{escape(workload.model)} · {workload.weights} weights</p>',
                apply_default_css=False,
            )
        with gr.Column(scale=4), gr.Tabs():
            with gr.Tab("Stream"):
                stream_panel.build(tab, fields, gpu)
            with gr.Tab("Compare"):
                study_panels.build_compare(tab, fields, gpu)
            with gr.Tab("Ablate"):
                study_panels.build_ablate(tab, fields, gpu)


def launch(catalogue: Catalogue, gpu: GpuCall, presets: Presets | None = None, **options: Any) -> gr.Blocks:
    """Build the page and serve it. `options` go to Gradio's `launch`."""
    page = build_page(catalogue, gpu, presets or Presets())
    css = "".join(map(asset, ["style.css", *(tab.stylesheet for tab in TABS.values() if tab.stylesheet)]))
    # The run history would keep every chunk of every stream in the browser's storage.
    # Gradio's check of its own page gives up after 3 s, which a busy machine can take, and then ends the app.
    options = {"mcp_server": True, "_frontend": False, **options}
    page.launch(theme=THEME, css=css, max_file_size="25mb", run_history=False, ssr_mode=False, **options)
    return page
