"""A program may end while any of our threads is inside torch, where stopping it would abort the process."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT

PRELUDE = """
import threading, time
import numpy as np, torch, zerostream

inside = threading.Event()
SECOND = np.zeros(16_000, "f4")

def compute(*_, seconds=100):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        torch.ones(200, 200) @ torch.ones(200, 200)
        inside.set()
"""
PROGRAMS = {
    "a step": """
model = zerostream.load("text", "seeded-tiny")
type(model.workload).start = compute
stream = model.stream("Hi")
""",
    "a load": """
model = zerostream.load("text", "seeded-tiny")
type(model.workload).load = lambda _: threading.current_thread() is threading.main_thread() or compute()
stream = model.stream("Hi")
""",
    "reading a recording": """
from zerostream.workloads.transcription.voice_activity import Silero
from zerostream.workloads.transcription.workload import SHORT_SECONDS
Silero.__call__ = compute
stream = zerostream.load("transcription", "seeded-tiny").stream((np.tile(SECOND, SHORT_SECONDS + 1), 16_000))
""",
    "listening to a caller": """
from zerostream.workloads.transcription.voice_activity import Silero
call = zerostream.load("conversation", "seeded-tiny").call(turn_detection="server_vad")
real = Silero.__call__
Silero.__call__ = lambda *arguments: compute(seconds=0.3) or real(*arguments)
call.hear(SECOND, 16_000)
""",
    "its own iterator, beside one that is blocked": """
model = zerostream.load("speech", "seeded-tiny")
streams = [model.stream(iter(threading.Event().wait, None)), model.stream(map(compute, "a"))]
""",
    "its own asynchronous iterator": """
async def computing():
    yield compute()

model = zerostream.load("speech", "seeded-tiny")
threading.Thread(target=next, args=(model.stream(computing()), None), daemon=True).start()
""",
    "freeing a server's models": """
import socket
from zerostream.serving.link import Host
from zerostream.serving.service import Service

Service.__del__ = lambda _: compute(seconds=0.3)
ours, theirs = socket.socketpair()
Host(Service({}), ours)
theirs.close()
""",
}


@pytest.mark.parametrize("work", PROGRAMS)
def test_a_program_ends_quietly_with_its_own_status_during(work):
    program = f"{PRELUDE}{PROGRAMS[work]}raise SystemExit(7 if inside.wait(60) else 'It never began.')"
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=90)
    assert ended.returncode == 7, ended.stderr
    assert not any(word in ended.stderr for word in ("Traceback", "Exception", "destroyed")), ended.stderr
