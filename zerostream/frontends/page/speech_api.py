"""What an API client can ask of speech. The signatures and docstrings here are the endpoints' own."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gradio as gr
from gradio.utils import get_upload_folder

from zerostream.core.errors import RequestError
from zerostream.frontends.page.files import served
from zerostream.frontends.page.gpu_call import checking
from zerostream.workloads.speech import transcription
from zerostream.workloads.speech.cloning.clip import read_clip
from zerostream.workloads.speech.config import LANGUAGES
from zerostream.workloads.speech.request import SpeechRequest, checked_name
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
    def __init__(self, router: Router) -> None:
        self.router = router

    def request(
        self,
        text: str = "",
        speaker: str | None = None,
        language: str | None = None,
        instruct: str | None = None,
        max_frames: int | None = None,
        seed: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        repetition_penalty: float | None = None,
        model: str | None = None,
        file: gr.FileData | None = None,
        reference: gr.FileData | None = None,
        reference_text: str | None = None,
        voice: gr.FileData | None = None,
        stream_text: bool = False,
    ) -> SpeechRequest:
        """Check a request for speech.

        Args:
            text: What to say, in up to 20,000 characters.
            speaker: A preset voice, one of aiden, dylan, eric, ono_anna, ryan, serena, sohee, uncle_fu and vivian.
            language: The language's English name, or auto.
            instruct: A description of a voice to design or, with a speaker, how to say the text.
            max_frames: Stop after this many frames of 80 ms.
            seed: Leave it out for a random one.
            temperature: 0 is greedy. The default is 0.9.
            top_k: 0 cuts nothing. The default is 50.
            top_p: 1, the default, cuts nothing.
            repetition_penalty: 1 is no penalty. The default is 1.05.
            model: One that the page offers, such as 1.7B-Base. The default is the first that fits the request.
            file: A UTF-8 text file to say in place of the text.
            reference: A recording of 1 to 30 seconds, of a voice that you have the right to clone.
            reference_text: The recording's exact words, which make the clone closer.
            voice: A saved voice, in place of a recording.
            stream_text: Feed the text a token a frame, not all of it first.
        """
        return self.router.request(
            text,
            speaker,
            language,
            instruct,
            model=model,
            file=uploaded(file),
            reference=uploaded(reference),
            reference_text=reference_text,
            voice=uploaded(voice),
            stream_text=stream_text,
            max_frames=max_frames,
            seed=seed,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
        )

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
