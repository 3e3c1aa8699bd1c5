import sys
import types

from caller import GOT, INSTRUCTIONS, KEY, SOCKET, pieces, run, weather

# See `environment.py`. Everything here is at 24 kHz, so a resampler that was made would be a fault.
sys.modules["pipecat_resampler"] = types.SimpleNamespace(Resampler=None, StreamResampler=None)

from pipecat.adapters.llm.schemas.function_schema import FunctionSchema  # noqa: E402
from pipecat.adapters.llm.schemas.tools_schema import ToolsSchema  # noqa: E402
from pipecat.frames import frames  # noqa: E402
from pipecat.pipeline.pipeline import Pipeline  # noqa: E402
from pipecat.pipeline.worker import PipelineParams  # noqa: E402
from pipecat.processors.aggregators.llm_context import LLMContext  # noqa: E402
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair  # noqa: E402
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService  # noqa: E402
from pipecat.services.openai.stt import OpenAIRealtimeSTTService  # noqa: E402
from pipecat.tests.utils import WaitUntilFrame, run_test  # noqa: E402


def said(name):
    return [frames.InputAudioRawFrame(piece, 24_000, 1) for piece in pieces(name)]


def waiting(condition):
    return WaitUntilFrame(condition=lambda: condition() or GOT["errors"], timeout=150)


async def play(service, pipeline, *steps):
    push = service.push_frame

    async def watched(frame, *more, **named):
        if isinstance(frame, frames.TTSAudioRawFrame):
            GOT["sound"] += len(frame.audio)
        elif isinstance(frame, frames.TTSTextFrame):
            GOT["text"] += frame.text
        elif isinstance(frame, frames.TranscriptionFrame):
            GOT["transcript"] = frame.text
        elif isinstance(frame, frames.ErrorFrame):
            GOT["errors"].append(frame.error)
        await push(frame, *more, **named)

    service.push_frame, rate = watched, PipelineParams(audio_in_sample_rate=24_000)
    await run_test(pipeline, frames_to_send=steps, pipeline_params=rate, start_timeout=60)


async def call():
    async def look_up(params):
        await params.result_callback(weather(**params.arguments))

    def answered(word):
        return waiting(lambda: word in GOT["text"] and not model._response_active)

    model = OpenAIRealtimeLLMService(api_key=KEY, base_url=SOCKET)
    model.register_function("weather", look_up)
    tools = ToolsSchema([FunctionSchema("weather", "The weather.", {"city": {"type": "string"}}, ["city"])])
    opening = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": "echo Welcome."}]
    pair = LLMContextAggregatorPair(LLMContext(opening, tools))
    steps = [frames.LLMRunFrame(), answered("welcome"), *said("story"), waiting(lambda: "boat" in GOT["text"])]
    steps += [*said("weather"), answered("Sunny"), *said("recall"), answered("Fine")]
    await play(model, Pipeline([pair.user(), model, pair.assistant()]), *steps)


async def transcribe():
    model, GOT["transcript"] = OpenAIRealtimeSTTService(api_key=KEY, base_url=SOCKET), ""
    turn = frames.VADUserStartedSpeakingFrame(), *said("name"), frames.VADUserStoppedSpeakingFrame()
    await play(model, model, waiting(lambda: model._session_ready), *turn, waiting(lambda: GOT["transcript"]))


run(call, transcribe)
