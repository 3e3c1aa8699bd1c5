"""Pipecat's services with their default settings. Takes a URL and a key, and prints what each one got, as JSON."""

import asyncio
import base64
import json
import sys
import types
from pathlib import Path

# See `environment.py`. Everything here is at 24 kHz, so a resampler that was made would be a fault.
sys.modules["pipecat_resampler"] = types.SimpleNamespace(Resampler=None, StreamResampler=None)

from pipecat.frames import frames  # noqa: E402
from pipecat.processors.aggregators.llm_context import LLMContext  # noqa: E402
from pipecat.services.elevenlabs.tts import ElevenLabsTTSService  # noqa: E402
from pipecat.services.openai.llm import OpenAILLMService  # noqa: E402
from pipecat.services.openai.stt import OpenAISTTService  # noqa: E402
from pipecat.services.openai.tts import OpenAIRealtimeTTSService, OpenAITTSService  # noqa: E402
from pipecat.tests.utils import WaitUntilFrame, run_test  # noqa: E402

URL, KEY = sys.argv[1:]
RECORDING = Path(__file__).parents[4] / "examples" / "austen.wav"
SOCKET = URL.replace("http", "ws", 1)


async def outcome(service, *steps):
    """A step is a frame to send, or the type of one to wait for."""
    seen, push = set(), service.push_frame

    async def watched(frame, *direction):
        seen.add(type(frame))
        await push(frame, *direction)

    def waiting(kind):
        return WaitUntilFrame(condition=lambda: kind in seen or frames.ErrorFrame in seen, timeout=120)

    service.push_frame = watched
    down, up = await run_test(service, frames_to_send=[waiting(s) if isinstance(s, type) else s for s in steps])
    audio = b"".join(frame.audio for frame in down if isinstance(frame, frames.TTSAudioRawFrame))
    return {
        "pcm": base64.b64encode(audio).decode(),
        "spoken": [frame.text for frame in down if isinstance(frame, frames.TTSTextFrame)],
        "text": "".join(frame.text for frame in down if isinstance(frame, frames.LLMTextFrame)),
        "errors": [frame.error for frame in up if isinstance(frame, frames.ErrorFrame)],
    }


def turn(text):
    return frames.LLMFullResponseStartFrame(), frames.LLMTextFrame(text), frames.LLMFullResponseEndFrame()


async def main():
    patient = {"api_key": KEY, "stop_frame_timeout_s": 60}  # a busy CPU may pause for longer than the default 3 s
    speakers = {
        "speech": lambda: OpenAITTSService(base_url=f"{URL}/v1", **patient),
        "realtime": lambda: OpenAIRealtimeTTSService(base_url=f"{SOCKET}/v1/realtime", **patient),
        "elevenlabs": lambda: ElevenLabsTTSService(url=SOCKET, **patient),
    }
    found = {}
    for name, speaker in speakers.items():
        found[name] = await outcome(speaker(), *turn("Hi there."), frames.TTSStoppedFrame)
    context = LLMContext([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
    chat = OpenAILLMService(api_key=KEY, base_url=f"{URL}/v1")
    found["chat"] = await outcome(chat, frames.LLMContextFrame(context), frames.LLMFullResponseEndFrame)
    for name in ("realtime", "elevenlabs"):
        steps = (*turn("and on " * 60), frames.TTSAudioRawFrame, frames.InterruptionFrame())
        found[f"{name} interrupted"] = await outcome(speakers[name](), *steps, *turn("Oh."), frames.TTSStoppedFrame)
    recording = RECORDING.read_bytes()
    (heard,) = [frame async for frame in OpenAISTTService(api_key=KEY, base_url=f"{URL}/v1").run_stt(recording)]
    found["transcription"] = {"text": getattr(heard, "text", ""), "errors": getattr(heard, "error", [])}
    print(json.dumps(found))


asyncio.run(main())
