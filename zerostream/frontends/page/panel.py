"""What the Stream, Compare and Ablate panels share: two buttons, a place for a refusal, and the way a run is served."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from html import escape
from typing import Any

import gradio as gr

from optim import Options
from zerostream.core.handle import Handle
from zerostream.core.requests import as_request_error
from zerostream.frontends.page import form_state, runs
from zerostream.frontends.page.gpu_call import watched
from zerostream.frontends.page.refusals import cause
from zerostream.frontends.page.runs import Message, RunLog
from zerostream.frontends.page.tab import Fields, asset
from zerostream.serving.jobs import Job
from zerostream.serving.service import BaseService

Values = dict[Any, Any]
"""By component. Under `"state"` is whatever the panel's script sent along."""


@dataclass(frozen=True)
class RunPlan:
    job: Job
    tell: Callable[[Iterator[Any]], Iterable[Message]]
    """From the job's events to the page's messages."""
    download: Callable[[Iterator[Message]], bytes] | None = None
    steerable: bool = False


def switches(names: str | Iterable[str]) -> Options:
    with as_request_error():
        return Options.parse(names)


def component(name: str, verb: str, html: str, script: str, **props: Any) -> gr.HTML:
    """`script` calls `panel`, from panel.js, with the object that shows a run."""
    template = asset("panel.html").replace("<!-- verb -->", escape(verb)).replace("<!-- view -->", html)
    return gr.HTML(
        html_template=template,
        js_on_load="".join(map(asset, ("page.js", "run.js", "form.js", "panel.js"))) + script,
        elem_id=name,
        apply_default_css=False,
        name=name,
        **props,
    )


def wire(
    panel: gr.HTML, own: Fields, borrowed: Fields, service: BaseService, plan: Callable[[Values], RunPlan]
) -> None:
    """The inputs, by name. Those that are `borrowed` are another panel's to keep over a reload."""
    store, inputs = runs.of_page(), {**borrowed, **own}
    form_state.connect(panel, inputs, own)

    def start(values: Values, event: gr.EventData) -> None:
        sent = event._data if isinstance(event._data, Mapping) else {}
        if (run := store.claim(sent.get("run"))) is None:
            return
        try:
            planned = plan({**values, "state": sent.get("state")})
            # Here, within the event, the visitor's quota token is at hand.
            handle = None if run.stopped else service.start(planned.job)
        except Exception as error:
            return run.write({"type": "end", "outcome": "refused", "cause": cause(error)})
        if handle is None:
            return run.write({"type": "end", "outcome": "stopped"})
        run.download, run.send = planned.download, handle.send if planned.steerable else None
        run.write({"type": "accepted", "steerable": planned.steerable})
        serving = (_serve, store, run, planned, handle)
        threading.Thread(target=contextvars.copy_context().run, args=serving, daemon=True).start()

    private: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
    started = panel.submit(start, set(inputs.values()), trigger_mode="multiple", **private)
    tell = f"() => document.querySelector('#{panel.elem_id} .zs-panel').dispatchEvent(new Event('zs-failed'))"
    started.failure(None, js=tell, **private)


def _serve(store: runs.RunLogs, run: RunLog, plan: RunPlan, handle: Handle) -> None:
    ending = {"outcome": "done"}

    def leaving() -> bool:
        if ending["outcome"] == "done" and (run.stopped or run.abandoned):
            ending["outcome"] = "stopped" if run.stopped else "abandoned"
        return ending["outcome"] != "done"

    try:
        with closing(watched(handle, leaving)) as events:
            for message in plan.tell(events):
                store.append(run, message)
    except Exception as error:
        ending = {"outcome": "failed", "cause": cause(error)}
    run.write({"type": "end", **ending})
