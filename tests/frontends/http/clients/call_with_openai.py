import asyncio
import base64
import json

from caller import GOT, INSTRUCTIONS, KEY, URL, pieces, run, three_turns, until, weather
from openai import AsyncOpenAI

client = AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY)
TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {}}}


def sending(connection):
    return lambda piece: connection.input_audio_buffer.append(audio=base64.b64encode(piece).decode())


async def read(connection, active):
    async for event in connection:
        if event.type == "error":
            GOT["errors"].append(event.error.message)
        elif event.type == "response.output_audio.delta":
            GOT["sound"] += len(event.delta)
        elif event.type == "response.output_audio_transcript.delta":
            GOT["text"] += event.delta
        elif event.type.endswith("transcription.completed"):
            GOT["transcript"] = event.transcript
        elif event.type == "response.created":
            active.append(event)
        elif event.type == "response.done":
            active.clear()
            for call in (item for item in event.response.output if item.type == "function_call"):
                result = {"call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
                await connection.conversation.item.create(item={"type": "function_call_output", **result})
                await connection.response.create()


async def call():
    async with client.realtime.connect(model="gpt-realtime") as connection:
        await connection.session.update(session={"type": "realtime", "instructions": INSTRUCTIONS, "tools": [TOOL]})
        reading = asyncio.create_task(read(connection, active := []))
        await three_turns(sending(connection), lambda: not active)
        reading.cancel()


async def transcribe():
    async with client.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        reading, GOT["transcript"] = asyncio.create_task(read(connection, [])), ""
        for piece in pieces("name"):
            await sending(connection)(piece)
        await until(lambda: GOT["transcript"])
        reading.cancel()


run(call, transcribe)
