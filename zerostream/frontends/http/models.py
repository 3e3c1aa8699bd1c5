"""The lists of models and voices."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from starlette.responses import Response

from zerostream.core.workload import Workload
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.errors import HttpError
from zerostream.frontends.http.wire import json_response

STARTED = int(time.time())
SERVED = ("text", "speech", "transcription")
"""The workloads that have routes. Chat clients offer the first model in the list."""


def model_id(workload: Workload) -> str:
    """A hub id as it is, but a folder's name without its path."""
    folder = Path(workload.model).expanduser()
    return folder.resolve().name if folder.is_dir() else workload.model


def served_id(workload: Workload, asked: str | None, stock: tuple[str, ...]) -> str:
    """The workload's `model_id`, if that is what was `asked` for, or a name that begins as one of `stock`."""
    model = model_id(workload)
    if asked is not None and asked.lower() != model.lower() and not asked.startswith(stock):
        raise HttpError(404, "model_not_found", f"Unknown model {asked[:40]!r}: this server has {model}.", "model")
    return model


def _models(call: Call) -> list[dict[str, Any]]:
    workloads, names = call.backend.service.workloads, []
    for name in filter(workloads.__contains__, SERVED):
        names += [
            (each, name) for each in (call.backend.voices.models if name == "speech" else [model_id(workloads[name])])
        ]
    return [
        {"id": name, "object": "model", "created": STARTED, "owned_by": "zerostream", "workload": workload}
        for name, workload in names
    ]


async def listing(call: Call) -> Response:
    return json_response({"object": "list", "data": _models(call)})


async def one(call: Call) -> Response:
    for model in _models(call):
        if model["id"] == call.scope["path_params"]["model"]:
            return json_response(model)
    raise HttpError(404, "model_not_found", "There is no such model: /v1/models lists them.", "model")


async def speech_models(call: Call) -> Response:
    models = call.backend.voices.models
    return json_response({"models": [{"id": name} for name in ["tts-1", *models] if models]})


async def voices(call: Call) -> Response:
    return json_response({"voices": [{"id": name, "name": name} for name in call.backend.voices.names]})
