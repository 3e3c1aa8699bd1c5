"""A panel's inputs, as its script sees them. The events here run in the browser, and never call the server."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

import gradio as gr


def connect(panel: gr.HTML, inputs: Mapping[str, Any], kept: Collection[str]) -> None:
    """Let assets/form.js follow `inputs` and fill them. It keeps those that are named in `kept` over a reload."""
    described = json.dumps(
        [{**_described(field), "name": name, "kept": name in kept} for name, field in inputs.items()]
    )
    fields = list(inputs.values())
    quiet: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}

    def call(method: str) -> str:
        form = f"document.querySelector('#{panel.elem_id} .zs-panel')?.zsForm"
        return f"(...values) => {form}?.{method}({described}, values)"

    gr.on([field.change for field in fields if hasattr(field, "change")], None, fields, js=call("edited"), **quiet)
    panel.submit(None, fields, js=call("sent"), **quiet)
    panel.apply(None, fields, fields, js=call("filled"), **quiet)


def _described(field: Any) -> dict[str, Any]:
    """A server that was started again may offer other choices."""
    choices = getattr(field, "choices", None)
    return {
        "choices": choices and [value for _, value in choices],
        "transient": "zs-transient" in (field.elem_classes or ()),
    }
