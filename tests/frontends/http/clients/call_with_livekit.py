import asyncio

import aiohttp
from caller import GOT, INSTRUCTIONS, KEY, URL, pieces, run, three_turns, weather
from livekit import rtc
from livekit.agents import Agent, AgentSession, function_tool, stt
from livekit.agents.voice import io
from livekit.plugins import openai

SERVER = {"base_url": f"{URL}/v1", "api_key": KEY}


def frame(piece):
    return rtc.AudioFrame(piece, 24_000, 1, len(piece) // 2)


class Microphone(io.AudioInput):
    def __init__(self):
        super().__init__(label="test")
        self.queue = asyncio.Queue()

    async def __anext__(self):
        return frame(await self.queue.get())


class Loudspeaker(io.AudioOutput):
    """It has played half of whatever is cut short."""

    def __init__(self):
        super().__init__(label="test", capabilities=io.AudioOutputCapabilities(pause=False))
        self.seconds, self.ending = 0, None

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        if not self.seconds:
            self.on_playback_started(created_at=0)
        self.seconds, GOT["sound"] = self.seconds + frame.duration, GOT["sound"] + len(frame.data)

    def flush(self):
        super().flush()
        self.ending = asyncio.get_running_loop().call_later(0.3, self.end, False)

    def clear_buffer(self):
        self.end(True)

    def end(self, cut):
        seconds, self.seconds = self.seconds, 0
        if self.ending:
            self.ending.cancel()
        if seconds:
            self.on_playback_finished(playback_position=seconds / (1 + cut), interrupted=cut)


@function_tool(name="weather")
async def look_up(city: str) -> str:
    """The weather."""
    return weather(city)


async def call():
    def added(event):
        GOT["text"] += event.item.text_content or "" if getattr(event.item, "role", "") == "assistant" else ""

    async with aiohttp.ClientSession() as http:
        session = AgentSession(llm=openai.realtime.RealtimeModel(**SERVER, http_session=http))
        session.input.audio, session.output.audio = (microphone := Microphone()), Loudspeaker()
        session.on("error", lambda event: GOT["errors"].append(str(event.error)))
        session.on("conversation_item_added", added)
        await session.start(Agent(instructions=INSTRUCTIONS, tools=[look_up]), record=False)
        # It hears nothing for the first 3 s of its first answer, while its echo canceller adapts.
        await three_turns(microphone.queue.put, lambda: True, pause=3.5)
        await session.aclose()


async def transcribe():
    async with aiohttp.ClientSession() as http:
        stream = (model := openai.STT(**SERVER, use_realtime=True)).stream()
        model._session = http  # which it otherwise takes from its job
        for piece in pieces("name"):
            stream.push_frame(frame(piece))
        async for event in stream:
            if event.type == stt.SpeechEventType.FINAL_TRANSCRIPT:
                GOT["transcript"] = event.alternatives[0].text
                break
        await stream.aclose()


run(call, transcribe)
