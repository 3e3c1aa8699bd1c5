"""`POST /v1/audio/transcriptions`."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException
from starlette.responses import Response

from zerostream.frontends.http.call import Call, Run
from zerostream.frontends.http.errors import HttpError, invalid, unsupported
from zerostream.frontends.http.fields import Fields
from zerostream.frontends.http.models import model_id
from zerostream.frontends.http.wire import EVENT_STREAM, event, json_response

MAX_BYTES = 27_000_000
"""OpenAI's 25 MiB, at which clients split their files, and the form around them."""
STOCK_MODELS = ("whisper-1", "gpt-")
"""How OpenAI's names begin. Each means the model that is served."""
MEDIA_TYPES = {"text": "text/plain", "srt": "application/x-subrip; charset=utf-8", "vtt": "text/vtt"}


async def create(call: Call) -> Response | None:
    model, request = model_id(call.api.workload("transcription")), await call.read(MAX_BYTES)
    try:
        form = await request.form(max_files=1, max_fields=64)
    except (MultiPartException, ValueError) as error:
        raise invalid(None, "The body is not a valid multipart form with one file.") from error
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise HttpError(400, "missing_parameter", "file is required: upload it in a multipart form.", "file")
        fields = _fields(form)
        if (asked := fields.take("model", str, model)).lower() != model.lower() and not asked.startswith(STOCK_MODELS):
            raise HttpError(404, "model_not_found", f"Unknown model {asked[:40]!r}: this server has {model}.", "model")
        format = fields.choose("response_format", "json", "verbose_json", *MEDIA_TYPES)
        streamed = fields.choose("stream", "false", "true", "False", "True").lower() == "true"
        if streamed and format not in ("json", "text"):
            raise invalid("stream", f"A stream is of text alone, so it cannot be {format}.")
        words = {name: fields.take(name, str) for name in ("language", "prompt", "reference_text", "use")}
        numbers = {name: _number(fields, name) for name in ("temperature", "seed")}
        fields.refuse({"chunking_strategy": ("auto",)})
        fields.finish()
        given = {"file": file.file, "format": format if format in MEDIA_TYPES else "text", **words, **numbers}
        run = await call.start("transcription", given)
    finally:
        await form.close()

    if streamed:
        await call.stream(_events(run), EVENT_STREAM, run.headers)
        return None
    text = "".join([chunk.text async for chunks in run.batches() for chunk in chunks])
    if format in MEDIA_TYPES:
        return Response(text + "\n" * (format == "text"), headers=run.headers, media_type=MEDIA_TYPES[format])
    whole = _verbose(run) if format == "verbose_json" else {}
    return json_response({"text": text, **whole}, headers=run.headers)


def _fields(form: FormData) -> Fields:
    """A form has no null, so a field that is empty counts as left out."""
    fields = Fields({})
    for key, value in form.multi_items():
        name = key.removesuffix("[]")
        if name == "timestamp_granularities":
            if value != "segment":
                raise unsupported(name)
        elif name != "file" and value != "":
            fields.left[name] = value
    return fields


def _number(fields: Fields, name: str) -> float | None:
    try:
        return None if (written := fields.take(name, str)) is None else float(written)
    except ValueError as error:
        raise invalid(name, f"{name} must be a number.") from error


async def _events(run: Run) -> AsyncIterator[bytes]:
    async for chunks in run.batches():
        yield b"".join(event({"type": "transcript.text.delta", "delta": each.text}) for each in chunks if each.text)
    yield event({"type": "transcript.text.done", "text": run.receipt.details["text"]})
    yield b"data: [DONE]\n\n"


def _verbose(run: Run) -> dict[str, Any]:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    details = run.receipt.details
    return {
        "task": "transcribe",
        "language": LANGUAGES.get(details["language"], ""),
        "duration": details["audio_seconds"],
        "segments": [
            {"id": index, **{name: segment[name] for name in ("start", "end", "text")}}
            for index, segment in enumerate(details["segments"])
        ],
        "receipt": run.receipt.to_json(),
    }
