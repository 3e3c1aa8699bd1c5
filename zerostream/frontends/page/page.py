"""The whole page."""

from __future__ import annotations

import threading
import time
from html import escape
from typing import Any

import gradio as gr

from zerostream.frontends.http import Api, Settings
from zerostream.frontends.page import api, files, results_tab, runs, stream_panel, study_panels, talk_tab
from zerostream.frontends.page.front import explain, in_front
from zerostream.frontends.page.gpu_call import Gpu
from zerostream.frontends.page.tab import Presets, Tab, asset
from zerostream.frontends.page.tabs import TABS
from zerostream.frontends.page.views import notice_html
from zerostream.pipelines.conversation.settings import needed_models
from zerostream.serving.catalogue import Catalogue
from zerostream.serving.front_process import run_in_front
from zerostream.serving.remote import as_service
from zerostream.serving.service import BaseService, Service
from zerostream.workloads.transcription.parameters import upload_limit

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
CALLERS = 32
"""At once, on each endpoint. Each holds one of Gradio's threads, and the page must still find one free."""


def build_page(
    catalogue: Catalogue, gpu: Gpu, presets: Presets, service: BaseService | None = None, routes: Api | None = None
) -> gr.Blocks:
    """The Talk tab needs the `routes` that will be in front of the page."""
    workloads, cache = catalogue.workloads, files.own_cache()
    service = service or as_service(gpu, workloads)
    tabs = {name: TABS[name](workload, presets, gpu) for name, workload in workloads.items()}
    opening = min(workloads, key=lambda name: workloads[name].weights == "seeded")
    with gr.Blocks(title="zerostream", fill_width=True, analytics_enabled=False, delete_cache=(HOUR, HOUR)) as page:
        gr.HTML(HEADER, apply_default_css=False)
        with gr.Tabs(selected=opening):
            if routes and set(needed := needed_models(False, bool(routes.settings.chat_server))) <= workloads.keys():
                with gr.Tab("Talk", id="talk"):
                    talk_tab.build({name: workloads[name] for name in needed}, routes.voices, presets)
            for name, tab in tabs.items():
                with gr.Tab(tab.title, id=name):
                    _build_tab(tab, service, catalogue.substitutions.get(name))
            with gr.Tab("Results", id="results"):
                results_tab.build()
        for tab in tabs.values():
            api.build(tab, service)
        store = runs.of_page()

    def tidy() -> None:
        while page.is_running:
            store.prune()
            files.sweep(cache, {path for block in page.blocks.values() for path in block.keep_in_cache})
            time.sleep(files.SWEEP_SECONDS)

    async def start_tidying() -> None:
        threading.Thread(target=tidy, daemon=True).start()

    def block_thread() -> None:
        """Gradio's own would wait for the open streams, and leave their jobs running."""
        try:
            while page.is_running:
                time.sleep(0.1)
        except KeyboardInterrupt:
            service.close()
            page.close(verbose=False)

    page.extra_startup_events.append(start_tidying)
    page.block_thread = block_thread
    return page.queue(max_size=32, default_concurrency_limit=CALLERS)


def _build_tab(tab: Tab, gpu: Gpu, substitution: str | None) -> None:
    workload = tab.workload
    if workload.weights == "seeded":
        gr.HTML(notice_html(substitution), apply_default_css=False)
    with gr.Row(elem_classes="zs-workspace"):
        with gr.Column(scale=2, elem_classes="zs-form"):
            fields = tab.form()
            gr.HTML(
                f'<p class="zs-quiet">{escape(workload.model)} · {workload.weights} weights</p>',
                apply_default_css=False,
            )
        with gr.Column(scale=4, elem_classes="zs-panels"), gr.Tabs():
            with gr.Tab("Stream"):
                stream_panel.build(tab, fields, gpu)
            with gr.Tab("Compare"):
                study_panels.build_compare(tab, fields, gpu)
            with gr.Tab("Ablate"):
                study_panels.build_ablate(tab, fields, gpu)


def launch(
    catalogue: Catalogue, gpu: Gpu, presets: Presets | None = None, *, settings: Settings | None = None, **options: Any
) -> gr.Blocks:
    """Build the page and serve it, with the HTTP routes that `settings` are for. `options` go to Gradio's `launch`."""
    routes = Api(as_service(gpu, catalogue.workloads), settings, explain)
    return _launch(catalogue, gpu, presets, routes, options)


def serve(
    catalogue: Catalogue,
    service: Service,
    presets: Presets | None = None,
    *,
    settings: Settings | None = None,
    **options: Any,
) -> None:
    """`launch` until it is stopped. The web server, its checks and its audio encoders get processes of their own."""

    def front(linked: BaseService) -> None:
        routes = Api(linked, settings, explain)
        routes.spread()
        _launch(catalogue, linked, presets, routes, options)

    run_in_front(service, front)


def _launch(catalogue: Catalogue, gpu: Gpu, presets: Presets | None, routes: Api, options: dict[str, Any]) -> gr.Blocks:
    page = build_page(catalogue, gpu, presets or Presets(), routes.service, routes)
    css = "".join(map(asset, ["style.css", "talk.css", *(tab.stylesheet for tab in TABS.values() if tab.stylesheet)]))
    # Gradio's check of its own page gives up after 3 s, which a busy machine can take, and then ends the app.
    options = {"mcp_server": True, "_frontend": False, "max_threads": 8 * CALLERS, **options}
    # The run history would keep every input in the browser's storage.
    with in_front(page, routes, options) as options:
        page.launch(theme=THEME, css=css, max_file_size=upload_limit(), run_history=False, ssr_mode=False, **options)
    return page
