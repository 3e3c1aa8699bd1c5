"""Speech's further endpoints. The signatures and docstrings here are the endpoints' own."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder

from optim.moved import renamed
from zerostream.core.errors import RequestError
from zerostream.core.requests import Request
from zerostream.frontends.page.files import served
from zerostream.frontends.page.gpu_call import checking
from zerostream.workloads.speech import transcription
from zerostream.workloads.speech.cloning.clip import read_clip
from zerostream.workloads.speech.config import LANGUAGES
from zerostream.workloads.speech.request import checked_name
from zerostream.workloads.speech.router import Router

VOICE_FILE = "voice.safetensors"


def uploaded(file: Any) -> Path | None:
    """Where Gradio put an upload. It passes other values on unchecked, and those must not be taken for paths."""
    if not file:
        return None
    name = file.get("path") if isinstance(file, dict) else file
    if isinstance(name, str) and "\0" not in name:
        path = Path(name).resolve()
        if path.is_relative_to(Path(get_upload_folder()).resolve()):
            return path
    raise RequestError("A file must be uploaded, not named: with gradio_client, pass it through handle_file.")


def recording(file: Any) -> Path:
    if (path := uploaded(file)) is None:
        raise RequestError("There is no recording: upload one, or record one with the microphone.")
    return path


class SpeechApi:
    @renamed(picker="router")
    def __init__(self, router: Router) -> None:
        self.router = self.picker = router

    def request(self, *args: Any, **kwargs: Any) -> Request:
        """The router's `request`, with uploads for its files."""
        given = inspect.signature(self.router.request).bind(*args, **kwargs).arguments
        given.update({name: uploaded(given.get(name)) for name in ("file", "reference", "voice")})
        return self.router.request(**given)

    def voice(self, reference: gr.FileData, reference_text: str | None = None, model: str | None = None) -> gr.FileData:
        """Clone a voice, and return it as a file that speech takes as `voice`. It uses no GPU time.

        Args:
            reference: A recording of 1 to 30 seconds, of a voice that you have the right to clone.
            reference_text: The recording's exact words, which make the clone closer.
            model: A Base model that the page offers. The default is the first.
        """
        with checking():
            content = self.router.clone(recording(reference), reference_text, model).dumps()
        return gr.FileData(path=served(content, VOICE_FILE), orig_name=VOICE_FILE).model_dump()  # type: ignore[return-value]

    def transcribe(self, reference: gr.FileData, language: str = "auto") -> str:
        """The words that Whisper hears in a recording, to correct and give as `reference_text`. It uses no GPU time.

        Args:
            reference: A recording of 1 to 30 seconds.
            language: The language's English name, or auto.
        """
        with checking():
            language = checked_name(language, {"auto": None, **LANGUAGES}, "language")
            return transcription.transcribe(read_clip(recording(reference)), language)
