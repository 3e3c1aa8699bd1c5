"""Whether a chat model picks the right one of three tools, or none.

    python -m benchmarks.tool_choice [--model HuggingFaceTB/SmolLM2-1.7B-Instruct]

The questions and their answers are model-labelled. Replies are greedy, and are read until their first call is named.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import zerostream

RESULTS = Path(__file__).parent / "results" / "tool_choice.json"
MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct@31b70e2e869a7173562077fd711b654946d38674"


def tool(name: str, description: str, argument: str, kind: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("get_weather", "Get the current weather in a city.", "city", "string"),
    tool("set_timer", "Start a countdown timer.", "minutes", "integer"),
    tool("play_music", "Play a song, an album or an artist.", "query", "string"),
]
QUESTIONS = {
    "get_weather": [
        "What's the weather in Oslo?",
        "Is it raining in Lima right now?",
        "Do I need a coat in Toronto today?",
        "How hot is it in Cairo?",
    ],
    "set_timer": [
        "Set a timer for ten minutes.",
        "Tell me when 3 minutes are up.",
        "The eggs need seven minutes, can you time them?",
        "Start a 25 minute countdown.",
    ],
    "play_music": [
        "Play some Mozart.",
        "I'd like to hear Blue in Green.",
        "Put on something by Nina Simone.",
        "Can we listen to jazz?",
    ],
    None: ["What is the capital of France?", "Good morning!", "How many legs does a spider have?", "Tell me a joke."],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    chat, rows = zerostream.load("text", args.model), []
    for wanted, questions in QUESTIONS.items():
        for question in questions:
            with chat.stream(question, tools=TOOLS, temperature=0, max_tokens=24, path="batched") as reply:
                called = next((call.name for chunk in reply for call in chunk.tool_calls), None)
            rows.append(
                {"question": question, "wanted": wanted, "called": called, "text": reply.receipt.details["text"]}
            )
            print(rows[-1], flush=True)
    about = {"model": args.model.partition("@")[0], "device": reply.receipt.device, "dtype": reply.receipt.dtype}
    args.out.write_text(json.dumps({**about, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
