"""The Python API: `zerostream.load(...).stream(...)`."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Concatenate, Generic, Literal, ParamSpec, Self, TypeVar, overload

import numpy as np

from zerostream.core.errors import RequestError
from zerostream.core.events import Chunk, Delivery
from zerostream.core.handle import Handle
from zerostream.core.receipt import Receipt
from zerostream.frontends.python_calls import ConversationModel
from zerostream.pipelines.conversation.settings import MODELS, needed_models
from zerostream.pipelines.conversation.thinking import ChatServer
from zerostream.serving.catalogue import served_models
from zerostream.serving.packages import open_store
from zerostream.serving.runner import DTYPES
from zerostream.serving.service import QUEUE, Service, Switches
from zerostream.weights.seeded import SEEDED_MODELS
from zerostream.workloads.registry import WORKLOADS
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.parameters import SpeechParameters
from zerostream.workloads.text.parameters import TextParameters
from zerostream.workloads.text.reply import TextChunk
from zerostream.workloads.transcription.parameters import TranscriptionParameters
from zerostream.workloads.transcription.transcript import TranscriptChunk
from zerostream.workloads.video.engine import VideoChunk
from zerostream.workloads.video.parameters import VideoParameters

C = TypeVar("C", bound=Chunk)
P = ParamSpec("P")


class Stream(Generic[C]):
    """A request that is under way. Iterate it for its chunks, with `for` or `async for`.

    Leaving a `with` block cancels it, and so does dropping the last reference to it.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        weakref.finalize(self, handle.cancel)

    @property
    def receipt(self) -> Receipt:
        """What ran and how fast, once the stream has ended or been cancelled."""
        handle = self._handle
        if handle.cancelled:
            handle.done.wait()
        if handle.receipt is None:
            raise handle.error or RuntimeError("There is no receipt yet: read the stream to its end, or cancel it.")
        return handle.receipt

    def cancel(self) -> None:
        """Stop at the next step, and free the slot. Chunks that were not yet read are dropped."""
        self._handle.cancel()

    def send(self, message: Any, *, cut: bool = False) -> None:
        """A piece of an `OPEN` text, or `END`; or a live video's next prompt, which with `cut` starts a new scene."""
        self._handle.send({"prompt": message, "cut": True} if cut else message)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> C:
        return next(chunk for chunk in map(self._chunk, self._handle) if chunk is not None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> C:
        while (chunk := self._chunk(await anext(self._handle))) is None:
            pass
        return chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        self.cancel()

    def _chunk(self, event: Any) -> C | None:
        return event.chunk if isinstance(event, Delivery) and not self._handle.cancelled else None  # type: ignore[return-value]


class Model:
    """A loaded model. Any number of threads may stream from it at once."""

    def __init__(self, service: Service) -> None:
        self.service = service
        ((self.name, self.workload),) = service.workloads.items()

    def stream(self, *args: Any, use: Switches = None, **parameters: Any) -> Stream[Any]:
        """Start a request. It takes the command's argument and flags, and `use` for the switches.

        Bad input raises `RequestError`, and a full queue `Overloaded`, here and before any GPU time.
        """
        given = inspect.signature(self.workload.request).bind_partial(*args).arguments
        if twice := given.keys() & parameters.keys():
            raise TypeError(f"stream() got multiple values for argument {min(twice)!r}")
        return Stream(self.service.submit(self.name, {**given, **parameters}, use))

    def join(self, chunks: Iterable[Any]) -> Any:
        """The whole output of a stream: its text, or the content of a WAV or MP4 file."""
        return self.workload.join(list(chunks))


# What follows only tells a type checker each workload's parameters and chunks.


@dataclass(frozen=True)
class _Use:
    use: Switches = field(default=None, kw_only=True)


@dataclass(frozen=True)
class _Speech(SpeechParameters, _Use):
    text: str | Iterable[str] | AsyncIterable[str] = ""  # type: ignore[assignment]


@dataclass(frozen=True)
class _Text(TextParameters, _Use): ...


@dataclass(frozen=True)
class _Video(VideoParameters, _Use): ...


@dataclass(frozen=True)
class _Transcription(TranscriptionParameters, _Use):
    file: str | os.PathLike[str] | BinaryIO | tuple[np.ndarray, int] | None = None  # type: ignore[assignment]


def _stream(parameters: Callable[P, Any], chunk: type[C]) -> Callable[Concatenate[Any, P], Stream[C]]:
    return Model.stream


_speak, _write, _film = _stream(_Speech, AudioChunk), _stream(_Text, TextChunk), _stream(_Video, VideoChunk)
_hear = _stream(_Transcription, TranscriptChunk)


class SpeechModel(Model):
    stream = _speak  # type: ignore[assignment]


class TextModel(Model):
    stream = _write  # type: ignore[assignment]


class VideoModel(Model):
    stream = _film  # type: ignore[assignment]


class TranscriptionModel(Model):
    stream = _hear  # type: ignore[assignment]


Name = str | os.PathLike[str] | None


@overload
def load(workload: Literal["speech"], model: Name = None, **settings: Any) -> SpeechModel: ...
@overload
def load(workload: Literal["text"], model: Name = None, **settings: Any) -> TextModel: ...
@overload
def load(workload: Literal["video"], model: Name = None, **settings: Any) -> VideoModel: ...
@overload
def load(workload: Literal["transcription"], model: Name = None, **settings: Any) -> TranscriptionModel: ...
@overload
def load(workload: Literal["conversation"], model: Name = None, **settings: Any) -> ConversationModel: ...
@overload
def load(workload: str, model: Name = None, **settings: Any) -> Model: ...
def load(  # type: ignore[misc]
    workload: str,
    model: Name = None,
    *,
    dtype: str | None = None,
    slots: int | None = None,
    queue: int | None = QUEUE,
    chat_url: str | None = None,
    chat_model: str | None = None,
) -> Model | ConversationModel:
    """Read a model into host memory. It goes to the GPU, if there is one, with its first request.

    Args:
        workload: `speech`, `text`, `video`, `transcription` or `conversation`.
        model: A hub id, a folder, or random weights such as `seeded-tiny`. The default is the workload's own.
            A conversation takes random weights for all its models, or any of them as `NAME=MODEL,...`.
        dtype: `bfloat16` or `float32`. The default is the former on a GPU, and the latter on a CPU.
        slots: The most requests that run at once.
        queue: The most that wait for a slot, or None for no limit.
        chat_url: For a conversation, an OpenAI-style server to think at.
        chat_model: The model to ask that server for.
    """
    if workload not in (*WORKLOADS, "conversation"):
        raise RequestError(f"Unknown workload {workload!r}: choose from {', '.join(WORKLOADS)}, conversation.")
    if dtype is not None and dtype not in DTYPES:
        raise RequestError(f"The dtype must be {' or '.join(DTYPES)}, not {dtype!r}.")
    models, server = {workload: None if model is None else os.fspath(model)}, None
    if workload == "conversation":
        server = ChatServer.of(chat_url, chat_model)
        models = _conversation_models(models[workload], server is not None)
    elif chat_url or chat_model:
        raise RequestError("Only a conversation thinks at a chat server.")
    workloads = {name: WORKLOADS[name].open(each) for name, each in models.items()}
    service = Service(workloads, dtype, open_store(), slots=slots, queue=queue)
    for served in workloads.values():
        served.load()
        served.serving(served.example()).load()
    if workload == "conversation":
        return ConversationModel(service, server)
    typed = {"speech": SpeechModel, "text": TextModel, "video": VideoModel, "transcription": TranscriptionModel}
    return typed.get(workload, Model)(service)


def _conversation_models(given: str | None, remote_chat: bool) -> dict[str, str | None]:
    named: dict[str, str | None] = dict.fromkeys(MODELS, given) if given in SEEDED_MODELS else {}
    if given and not named and ("=" not in given or (named := served_models(given)).keys() - set(MODELS)):
        raise RequestError(f"Name a conversation's models as NAME=MODEL,..., where NAME is {' or '.join(MODELS)}.")
    return {name: named.get(name) or WORKLOADS[name].roomy_default() for name in needed_models(False, remote_chat)}
