"""What the scripts that hold a call share. Each takes a URL, a key and a folder of turns, and prints JSON."""

import asyncio
import json
import sys
from pathlib import Path

URL, KEY, FOLDER = sys.argv[1:]
SOCKET = f"{URL.replace('http', 'ws', 1)}/v1/realtime"
INSTRUCTIONS = "Be brief."
GOT = {"text": "", "sound": 0, "cities": [], "errors": [], "transcript": ""}


def pieces(name):
    """Of 20 ms."""
    audio = (Path(FOLDER) / name).read_bytes()
    return [audio[start : start + 960] for start in range(0, len(audio) - 959, 960)]


def weather(city):
    GOT["cities"].append(city)
    return "So Sunny."  # the history keeps whole words, and Pipecat says that it played only part of the answer


async def until(condition):
    async with asyncio.timeout(150):
        while not (condition() or GOT["errors"]):
            await asyncio.sleep(0.02)


async def three_turns(send, answered, pause=0):
    """The second interrupts a story that never ends. `answered` says whether the latest answer is over."""
    for name, heard in (("story", lambda: GOT["sound"]), ("weather", lambda: "Sunny" in GOT["text"] and answered())):
        for piece in pieces(name):
            await send(piece)
        await until(heard)
        await asyncio.sleep(pause)
    await asyncio.sleep(8)  # a client that plays the answer would else report it unheard, and the history would drop it
    for piece in pieces("recall"):
        await send(piece)
    await until(lambda: "Fine" in GOT["text"] and answered())


def run(*parts):
    async def main():
        for part in parts:
            await part()

    try:
        asyncio.run(main())
    finally:
        print(json.dumps(GOT))
