"""`POST /v1/audio/transcriptions`."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.responses import Response

from zerostream.frontends.http import streams
from zerostream.frontends.http.bodies import Body, must, only
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.errors import HttpError, invalid
from zerostream.frontends.http.models import served_id
from zerostream.frontends.http.streams import ServedStream
from zerostream.frontends.http.wire import EVENT_STREAM, event, json_response

MAX_BYTES = 27_000_000
"""OpenAI's 25 MiB, at which clients split their files, and the form around them."""
STOCK_MODELS = ("whisper-1", "gpt-")
"""How OpenAI's names begin. Each means the model that is served."""
MEDIA_TYPES = {"text": "text/plain", "srt": "application/x-subrip; charset=utf-8", "vtt": "text/vtt"}


def _written_number(written: Any) -> float:
    try:
        return float(written)
    except (ValueError, TypeError):
        raise must("a number") from None


FormNumber = Annotated[float | None, BeforeValidator(_written_number)]


class TranscriptionForm(Body):
    model: str | None = None
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    stream: Literal["false", "true", "False", "True"] = "false"
    language: str | None = None
    prompt: str | None = None
    reference_text: str | None = None
    temperature: FormNumber = None
    seed: FormNumber = None
    timestamp_granularities: Annotated[Any, only({"segment"})] = None
    chunking_strategy: Annotated[Any, only("auto")] = None


async def create(call: Call) -> Response | None:
    workload, request = call.backend.workload("transcription"), await call.read(MAX_BYTES)
    try:
        form = await request.form(max_files=1, max_fields=64)
    except (MultiPartException, HTTPException, ValueError) as error:  # inside an app, Starlette raises the second
        raise invalid(None, "The body is not a valid multipart form with one file.") from error
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise HttpError(400, "missing_parameter", "file is required: upload it in a multipart form.", "file")
        fields = TranscriptionForm.of(_fields(form))
        served_id(workload, fields.model, STOCK_MODELS)
        format, streamed = fields.response_format, fields.stream.lower() == "true"
        if streamed and format not in ("json", "text"):
            raise invalid("stream", f"A stream is of text alone, so it cannot be {format}.")
        given = {
            name: getattr(fields, name) for name in ("language", "prompt", "reference_text", "temperature", "seed")
        }
        given |= {"file": file.file, "format": format if format in MEDIA_TYPES else "text", **fields.own(None)}
        run = await streams.start(call, "transcription", given)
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


def _fields(form: FormData) -> dict[str, Any]:
    """A form has no null, so a field that is empty counts as left out."""
    fields: dict[str, Any] = {}
    for key, value in form.multi_items():
        name = key.removesuffix("[]")
        if name == "timestamp_granularities":
            fields.setdefault(name, set()).add(value)
        elif name != "file" and value != "":
            fields[name] = value
    return fields


async def _events(run: ServedStream) -> AsyncIterator[bytes]:
    async for chunks in run.batches():
        yield b"".join(event({"type": "transcript.text.delta", "delta": each.text}) for each in chunks if each.text)
    yield event({"type": "transcript.text.done", "text": run.receipt.details["text"]})
    yield b"data: [DONE]\n\n"


def _verbose(run: ServedStream) -> dict[str, Any]:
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
