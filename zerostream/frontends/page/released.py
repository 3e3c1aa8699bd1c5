"""Names of release 14a8ce5 that the page no longer uses. They stay for the programs that do."""

from __future__ import annotations

import uuid
from html import escape
from typing import Any

import gradio as gr

from zerostream.compare import Ablation, Comparison
from zerostream.compare.tables import markdown
from zerostream.core.events import Status
from zerostream.frontends.page.files import served

BACKLOG_CHARACTERS = 12_000_000


class Backlog:
    """A run's latest messages, by number, as the value of a component."""

    def __init__(self) -> None:
        self._run, self._count, self._size = uuid.uuid4().hex, 0, 0
        self._kept: dict[str, dict[str, Any]] = {}

    def add(self, message: dict[str, Any]) -> dict[str, Any]:
        while self._size > BACKLOG_CHARACTERS:
            self._size -= len(str(self._kept.pop(next(iter(self._kept)))))
        self._kept[f"m{self._count}"] = message
        self._count, self._size = self._count + 1, self._size + len(str(message))
        return {"run": self._run, "count": self._count, "messages": dict(self._kept)}


def downloads(report: Comparison | Ablation | None) -> tuple[gr.DownloadButton, ...]:
    """The buttons for a report's JSON and Markdown: to lay out, or as an update."""
    files: list[str | None] = [None, None]
    if report:
        texts = {"json": report.dumps(), "md": markdown(report)}
        files = [served(text.encode(), f"{report.kind}.{suffix}") for suffix, text in texts.items()]
    return tuple(
        gr.DownloadButton(f"Download {name}", file, visible=report is not None, size="sm")
        for name, file in zip(("JSON", "Markdown"), files, strict=True)
    )


def progress_html(status: Status) -> str:
    done = "" if status.done is None else f' value="{status.done:.2f}"'
    return f'<p class="zs-progress" role="status"><progress{done}></progress>{escape(status.message)}</p>'
