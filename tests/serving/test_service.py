import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from optim import hardware
from tests.helpers import Result, eventually, fixed
from zerostream.core.errors import RunError
from zerostream.core.events import Delivery, Step
from zerostream.core.parameters import OPEN
from zerostream.serving.jobs import StreamJob
from zerostream.serving.runner import Placement
from zerostream.serving.service import Service
from zerostream.workloads.speech import Speech

SPEECH = Speech("seeded-tiny")


@pytest.fixture
def worker(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    return Service({"speech": SPEECH})


@pytest.fixture
def jobs(tuned):
    requests = [SPEECH.request("One thing.", seed=1), SPEECH.request("Quite another thing.", "ryan", seed=2)]
    return [StreamJob("speech", fixed(request, 8), tuned) for request in requests]


def test_overlapping_requests_each_equal_their_solo_run(worker, jobs):
    solo = [Result.of(worker.run(job)).audio for job in jobs]
    assert not np.array_equal(*solo)
    interleaved = list(zip(*zip(*map(worker.run, jobs), strict=True), strict=True))
    with ThreadPoolExecutor(2) as pool:
        threaded = list(pool.map(lambda job: list(worker.run(job)), jobs))
    for events, expected in zip(interleaved + threaded, solo * 2, strict=True):
        np.testing.assert_array_equal(Result.of(events).audio, expected)


def test_a_cancelled_request_does_not_affect_the_next(worker, jobs, tuned):
    solo = Result.of(worker.run(jobs[0])).audio
    running = worker.run(StreamJob("speech", fixed(jobs[1].request, 3000), tuned))
    next(event for event in running if isinstance(event, Delivery) and event.steps >= 3)
    running.close()
    np.testing.assert_array_equal(Result.of(worker.run(jobs[0])).audio, solo)


class Scripted:
    workload, request = "speech", None

    def __init__(self, script):
        self.run = script


def test_closing_the_generator_stops_the_job_at_its_next_step():
    worker, closed, steps = Service({"speech": SPEECH}), threading.Event(), []

    def script(runner):
        yield "started"
        closed.wait()
        for index in range(100):
            steps.append(index)
            yield Step()

    running = worker.run(Scripted(script))
    assert next(running) == "started"
    running.close()
    closed.set()
    assert list(worker.run(Scripted(lambda runner: (word for word in ["next"])))) == ["next"]
    assert steps == [0]


def test_running_out_of_gpu_memory_is_a_sentence():
    def script(runner):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")

    with pytest.raises(RunError, match="too little free memory for seeded-tiny"):
        list(Service({"speech": SPEECH}).run(Scripted(script)))


def test_a_full_gpu_drops_the_other_models_and_the_job_goes_on():
    worker, engines = Service({"speech": SPEECH, "other": Speech("seeded-tiny")}), []

    def occupy(runner):
        engines.append(weakref.ref(runner.engine))
        yield "placed"

    def script(runner):
        if engines[0]() is not None:
            raise torch.OutOfMemoryError
        yield "served"

    first = Scripted(occupy)
    first.workload = "other"
    assert "placed" in list(worker.run(first))
    assert list(worker.run(Scripted(script))) == ["served"]


def test_a_gpu_without_bf16_runs_in_float32_and_says_why(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(hardware, "capability", lambda device: (7, 5))
    placement = Placement.choose("bfloat16")
    assert placement.dtype == "float32"
    assert "BF16 needs compute capability 8.0, and this GPU has 7.5" in placement.note


def test_a_quiet_service_empties_the_device_and_the_next_request_fills_it_again(worker, jobs):
    service = Service(worker.workloads, idle_unload=0.2)
    with service.submit("speech", {"text": OPEN, "path": "batched"}, jobs[0].options):  # it is not quiet yet
        first = Result.of(service.run(jobs[0]))
        engine, held = weakref.ref(service.runners.peek(SPEECH).engine), torch.cuda.memory_allocated()
    eventually(lambda: engine() is None)
    assert torch.cuda.memory_allocated() < held or not torch.cuda.is_available()
    again = Result.of(service.run(jobs[0]))
    assert ("upload" in again.receipt.setup, np.array_equal(again.audio, first.audio)) == (True, True)
