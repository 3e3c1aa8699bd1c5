"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

from __future__ import annotations

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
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
from zerostream.workloads.transcription.parameters import upload_limit

FORM_BYTES = 1_000_000
"""Room for the form around a file of the largest size."""
STOCK_MODELS = ("whisper-1", "gpt-")
"""How OpenAI's names begin. Each means the model that is served."""
MEDIA_TYPES = {"text": "text/plain", "srt": "application/x-subrip; charset=utf-8", "vtt": "text/vtt"}
PARAMETERS = ("language", "prompt", "reference_text", "temperature", "seed", "task", "vad", "retries", "track")


def _written_number(written: Any) -> float:
    try:
        return float(written)
    except (ValueError, TypeError):
        raise must("a number") from None


def _written_flag(written: Any) -> bool:
    if str(written).lower() not in ("true", "false"):
        raise must("true or false")
    return written.lower() == "true"


FormNumber = Annotated[float | None, BeforeValidator(_written_number)]
FormFlag = Annotated[bool | None, BeforeValidator(_written_flag)]


class TranscriptionForm(Body):
    model: str | None = None
    response_format: Literal["json", "verbose_json", "text", "srt", "vtt"] = "json"
    stream: FormFlag = None
    language: str | None = None
    prompt: str | None = None
    reference_text: str | None = None
    temperature: FormNumber = None
    seed: FormNumber = None
    task: str | None = None
    vad: FormFlag = None
    retries: FormFlag = None
    track: FormNumber = None
    timestamp_granularities: list[Literal["segment", "word"]] = Field(default_factory=list)
    chunking_strategy: Annotated[Any, only("auto")] = None


async def translate(call: Call) -> Response | None:
    return await create(call, task="translate")


async def create(call: Call, **fixed: str) -> Response | None:
    workload = call.backend.workload("transcription")
    call.backend.service.refuse_if_full("transcription")
    async with _upload(call) as (file, written):
        fields = TranscriptionForm.of(written | fixed)
        served_id(workload, fields.model, STOCK_MODELS)
        format, words = fields.response_format, "word" in fields.timestamp_granularities
        if fields.stream and format not in ("json", "text"):
            raise invalid("stream", f"A stream is of text alone, so it cannot be {format}.")
        if words and format != "verbose_json":
            raise invalid("timestamp_granularities", "timestamp_granularities needs the response_format verbose_json.")
        given = {name: getattr(fields, name) for name in PARAMETERS} | fields.own(None)
        given |= {"file": file, "format": format if format in MEDIA_TYPES else "text", "word_times": words}
        run = await streams.start(call, "transcription", given)
        if fields.stream:
            await call.stream(_events(run), EVENT_STREAM, run.headers)
            return None
        text = "".join([chunk.text async for chunks in run.batches() for chunk in chunks])
    if format in MEDIA_TYPES:
        return Response(text + "\n" * (format == "text"), headers=run.headers, media_type=MEDIA_TYPES[format])
    whole = _verbose(run, words) if format == "verbose_json" else {}
    return json_response({"text": text, **whole}, headers=run.headers)


@asynccontextmanager
async def _upload(call: Call) -> AsyncIterator[tuple[Path, dict[str, Any]]]:
    """The file, on disk for as long as it is being heard, and the form's other fields."""
    try:
        form = await call.streamed(upload_limit() + FORM_BYTES).form(max_files=1, max_fields=64)
    except (MultiPartException, HTTPException, ValueError) as error:  # inside an app, Starlette raises the second
        raise invalid(None, "The body is not a valid multipart form with one file.") from error
    with NamedTemporaryFile(prefix="zerostream-upload-") as kept:
        try:
            if not isinstance(file := form.get("file"), UploadFile):
                raise HttpError(400, "missing_parameter", "file is required: upload it in a multipart form.", "file")
            await asyncio.to_thread(shutil.copyfileobj, file.file, kept)  # Starlette's own copy has no name
            kept.flush()
        finally:
            await form.close()
        yield Path(kept.name), _fields(form)


def _fields(form: FormData) -> dict[str, Any]:
    """A form has no null, so a field that is empty counts as left out."""
    fields: dict[str, Any] = {}
    for key, value in form.multi_items():
        name = key.removesuffix("[]")
        if name == "timestamp_granularities":
            fields.setdefault(name, []).append(value)
        elif name != "file" and value != "":
            fields[name] = value
    return fields


async def _events(run: ServedStream) -> AsyncIterator[bytes]:
    async for chunks in run.batches():
        yield b"".join(event({"type": "transcript.text.delta", "delta": each.text}) for each in chunks if each.text)
    yield event({"type": "transcript.text.done", "text": run.receipt.details["text"]})
    yield b"data: [DONE]\n\n"


def _verbose(run: ServedStream, words: bool) -> dict[str, Any]:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    details = run.receipt.details
    found = (word for segment in details["segments"] for word in segment["words"])
    timed = [{"word": word["text"].strip(), "start": word["start"], "end": word["end"]} for word in found]
    return {
        "task": details["task"],
        "language": "english" if details["task"] == "translate" else LANGUAGES.get(details["language"], ""),
        "duration": details["audio_seconds"],
        "segments": [
            {"id": index, **{name: value for name, value in segment.items() if name not in ("number", "words")}}
            for index, segment in enumerate(details["segments"])
        ],
        **({"words": timed} if words else {}),
        "receipt": run.receipt.to_json(),
    }
