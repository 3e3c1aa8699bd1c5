"""LiveKit's plugins with their default settings. Takes a URL and a key, and prints what each one got, as JSON."""

import asyncio
import base64
import json
import sys
import wave
from pathlib import Path

import aiohttp
from livekit import rtc
from livekit.agents import APIConnectOptions, llm
from livekit.agents.types import USERDATA_TIMED_TRANSCRIPT
from livekit.plugins import elevenlabs, openai

URL, KEY = sys.argv[1:]
RECORDING = Path(__file__).parents[4] / "examples" / "austen.wav"
SERVER = {"base_url": f"{URL}/v1", "api_key": KEY}
ONCE = {"conn_options": APIConnectOptions(max_retry=0, timeout=60)}  # a retry would hide a fault


async def heard(stream):
    async with stream:
        frames = [audio.frame async for audio in stream]
    return {
        "pcm": base64.b64encode(b"".join(bytes(frame.data) for frame in frames)).decode(),
        "rate": frames[0].sample_rate,
        "spoken": "".join(word for frame in frames for word in frame.userdata.get(USERDATA_TIMED_TRANSCRIPT, [])),
    }


async def main():
    speech = openai.TTS(**SERVER)
    speech.prewarm()
    found = {"speech": await heard(speech.synthesize("Hi there.", **ONCE))}

    async with aiohttp.ClientSession() as session:
        eleven = elevenlabs.TTS(**SERVER, http_session=session)
        found["elevenlabs whole"] = await heard(eleven.synthesize("Hi there.", **ONCE))
        stream = eleven.stream(**ONCE)
        for piece in ("Hi th", "ere."):
            stream.push_text(piece)
        stream.end_input()
        found["elevenlabs"] = await heard(stream)
        await eleven.aclose()

    context = llm.ChatContext()
    context.add_message(role="system", content="Be brief.")
    context.add_message(role="user", content="Hi")
    async with openai.LLM(**SERVER).chat(chat_ctx=context, **ONCE) as reply:
        found["chat"] = {"text": "".join([chunk.delta.content or "" async for chunk in reply if chunk.delta])}
    with wave.open(str(RECORDING)) as file:
        recording = rtc.AudioFrame(file.readframes(-1), file.getframerate(), 1, file.getnframes())
    found["transcription"] = {"text": (await openai.STT(**SERVER).recognize(recording, **ONCE)).alternatives[0].text}
    await speech.aclose()
    print(json.dumps(found))


asyncio.run(main())
