"""Errors on the page. They stay beside the form, where a toast would fade and Gradio's overlay would cover it."""

from __future__ import annotations

import html
import logging
import re
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from optim.measure.tally import summary
from zerostream.core.errors import ZerostreamError

log = logging.getLogger(__name__)


def cause(error: Exception) -> str:
    """As plain text. A Gradio error, such as ZeroGPU's for a spent quota, is HTML."""
    if isinstance(error, ZerostreamError):
        return str(error)
    if isinstance(error, gr.Error):
        return html.unescape(re.sub(r"<[^>]*>", "", error.message))
    log.error("A run failed", exc_info=error)
    return f"The run failed ({summary(error)}). Please try again."


def alert(**options: Any) -> gr.HTML:
    return gr.HTML(apply_default_css=False, elem_classes="zs-alerts", **options)


def listen(
    event: Callable[..., Any], action: Callable[..., Any], inputs: Any, outputs: Sequence[Any], at: gr.HTML, **more: Any
) -> Any:
    """Run `action` on `event`. If it refuses, the cause shows in `at` until an input changes, and its outputs stay."""

    def attempt(*values: Any) -> list[Any]:
        try:
            result = action(*values)
        except Exception as error:
            return [f'<p class="zs-alert" role="alert">{html.escape(cause(error))}</p>', *[gr.skip()] * len(outputs)]
        return ["", *(result if len(outputs) > 1 else [result])]

    if edits := [each.change for each in (inputs if isinstance(inputs, list) else [inputs]) if hasattr(each, "change")]:
        gr.on(edits, None, None, at, js="() => ''", api_visibility="private", show_progress="hidden")
    return event(attempt, inputs, [at, *outputs], api_visibility="private", show_progress_on=list(outputs), **more)
