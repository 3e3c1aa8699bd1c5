"""A tool call and its answer, through Pipecat's and LiveKit's own loops. Takes a URL and a key, and prints JSON."""

import asyncio
import json
import sys
import types

sys.modules["pipecat_resampler"] = types.SimpleNamespace(Resampler=None, StreamResampler=None)  # see `environment.py`

from livekit.agents import Agent, AgentSession, function_tool  # noqa: E402
from livekit.plugins import openai  # noqa: E402
from pipecat.adapters.schemas.function_schema import FunctionSchema  # noqa: E402
from pipecat.adapters.schemas.tools_schema import ToolsSchema  # noqa: E402
from pipecat.frames import frames  # noqa: E402
from pipecat.pipeline.pipeline import Pipeline  # noqa: E402
from pipecat.processors.aggregators.llm_context import LLMContext  # noqa: E402
from pipecat.processors.aggregators.llm_response_universal import LLMAssistantAggregator  # noqa: E402
from pipecat.services.openai.llm import OpenAILLMService  # noqa: E402
from pipecat.tests.utils import WaitUntilFrame, run_test  # noqa: E402

URL, KEY = sys.argv[1:]
SERVER = {"base_url": f"{URL}/v1", "api_key": KEY}
DEGREES = {"Oslo": 4, "Rome": 19}


async def pipecat():
    async def weather(call):
        await call.result_callback(DEGREES[call.arguments["city"]])

    tool = FunctionSchema("weather", "The sky over a city.", {"city": {"type": "string"}}, ["city"])
    context = LLMContext([{"role": "user", "content": "Oslo and Rome?"}], ToolsSchema([tool]))
    (chat := OpenAILLMService(**SERVER)).register_function("weather", weather)

    def answer():
        last = context.get_messages()[-1]
        return last["role"] == "assistant" and not last.get("tool_calls") and last.get("content")

    steps = [frames.LLMContextFrame(context), WaitUntilFrame(condition=answer, timeout=120)]
    await run_test(Pipeline([chat, LLMAssistantAggregator(context)]), frames_to_send=steps)
    return {"text": answer()}


async def livekit():
    @function_tool
    async def weather(city: str) -> int:
        """The sky over a city."""
        return DEGREES[city]

    async with AgentSession(llm=openai.LLM(**SERVER)) as session:
        await session.start(Agent(instructions="Be brief.", tools=[weather]))
        result = await session.run(user_input="Oslo and Rome?")
    return {"text": result.events[-1].item.text_content}


print(json.dumps({"pipecat": asyncio.run(pipecat()), "livekit": asyncio.run(livekit())}))
