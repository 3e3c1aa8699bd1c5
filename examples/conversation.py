"""Answer a recorded question aloud: python examples/conversation.py QUESTION.wav [MODELS]"""

import sys
import wave

import zerostream
from zerostream.pipelines.conversation.messages import AnswerDone, AnswerSound, Transcribed

assistant = zerostream.load("conversation", *sys.argv[2:])
with assistant.call(instructions="Be very brief.", speaker="ryan") as call, wave.open("answer.wav", "wb") as out:
    out.setparams((1, 2, 24_000, 0, "NONE", ""))
    call.hear(sys.argv[1])  # or a microphone's samples, as they come
    for event in call:
        if isinstance(event, Transcribed):
            print("You:", event.text)
        elif isinstance(event, AnswerSound):
            out.writeframes(event.chunk.pcm())
        elif isinstance(event, AnswerDone) and event.reason != "turn_detected":
            print("It:", *(item.text for item in event.items))
            break
