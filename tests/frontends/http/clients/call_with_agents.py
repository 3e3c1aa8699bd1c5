import asyncio

import numpy as np
from agents import function_tool, set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimeRunner
from agents.voice import OpenAISTTModel, StreamedAudioInput, STTModelSettings
from caller import GOT, INSTRUCTIONS, KEY, SOCKET, URL, pieces, run, three_turns, weather
from openai import AsyncOpenAI

set_tracing_disabled(True)  # or traces would be sent to OpenAI


@function_tool(name_override="weather")
def look_up(city: str) -> str:
    """The weather."""
    return weather(city)


async def call():
    async def read():
        async for event in session:
            if event.type == "error":
                GOT["errors"].append(str(event.error))
            elif event.type == "audio":
                GOT["sound"] += len(event.audio.data)
            elif event.type == "raw_model_event" and event.data.type == "transcript_delta":
                GOT["text"] += event.data.delta
            elif event.type in ("agent_start", "agent_end"):
                active[:] = [event] * (event.type == "agent_start")

    agent, active = RealtimeAgent("Assistant", instructions=INSTRUCTIONS, tools=[look_up]), []
    async with await RealtimeRunner(agent).run(model_config={"url": SOCKET, "api_key": KEY}) as session:
        reading = asyncio.create_task(read())
        await three_turns(session.send_audio, lambda: not active)
        reading.cancel()


async def transcribe():
    model, sound = (
        OpenAISTTModel("gpt-4o-transcribe", AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY)),
        StreamedAudioInput(),
    )
    session = await model.create_session(sound, STTModelSettings(), False, False)
    for piece in pieces("name"):
        await sound.add_audio(np.frombuffer(piece, "<i2"))
    await sound.add_audio(None)
    GOT["transcript"] = " ".join([turn async for turn in session.transcribe_turns()])
    await session.close()


run(call, transcribe)
