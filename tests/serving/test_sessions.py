"""Requests that overlap, wait, stall, leave and run out of memory."""

import gc
import pickle
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from optim import Options, Tally, Unavailable, Variants
from optim.cache import Cache
from optim.measure import tally
from tests.helpers import NONE, Result, eventually, fixed, runner_for
from zerostream import Overloaded, RunError
from zerostream.compare import Compare
from zerostream.core import clock
from zerostream.core.events import Chunk, Delivery, Ending, Step
from zerostream.core.handle import Handle
from zerostream.core.parameters import END, OPEN
from zerostream.core.state import State
from zerostream.serving import scheduler
from zerostream.serving.jobs import StreamJob
from zerostream.serving.remote import RemoteService
from zerostream.serving.service import Service
from zerostream.serving.tasks import StreamTask, Terms
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.codec.vocoder import Vocoder
from zerostream.workloads.text import Text
from zerostream.workloads.video import Video

MIG_FULL = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":1154'


@pytest.fixture(scope="module")
def workloads():
    return {"speech": Speech("seeded-tiny"), "text": Text("seeded-tiny"), "video": Video("seeded-tiny")}


@pytest.fixture
def service(workloads, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    made = Service(workloads)
    yield made
    made.close()
    eventually(lambda: not made.running)


@pytest.fixture
def job(workloads, tuned):
    def job(name, steps, seed=1, options=tuned):
        return StreamJob(name, fixed(workloads[name].request("Hello there. " * seed, seed=seed), steps), options)

    return job


def content(result):
    first = result.chunks[0]
    if hasattr(first, "samples"):
        return result.audio.tobytes()
    return [chunk.text if hasattr(first, "text") else chunk.fragment for chunk in result.chunks]


def started(handle):
    next(event for event in handle if isinstance(event, Delivery))
    return handle


@pytest.mark.parametrize(
    ("name", "path"),
    [("text", "single"), ("text", "batched"), ("speech", "single"), ("speech", "batched"), ("video", None)],
)
def test_a_receipt_tells_what_was_delivered_wherever_a_cancellation_falls(workloads, name, path):
    runner, given = runner_for(workloads[name]), {"path": path} if path else {}
    job = StreamJob(name, fixed(workloads[name].request("Hello.", seed=1, **given), 2), NONE)
    for turns in range(100):
        task, other = (StreamTask(job, runner, Handle(), Terms(2)) for _ in range(2))
        for turn in range(turns):
            StreamTask.step([task]) if turn else task.start()
        if path == "batched" and task.state is not State.ENDED:  # a step without it can still bring it events
            other.start()
            StreamTask.step([other])
        if not (whole := task.state is State.ENDED):
            task.cancel()
        for each in (task, other):
            each.close()
        task.handle.finish()
        result = Result.of(task.handle)
        assert (result.receipt.stop_reason == "cancelled") != whole
        assert result.receipt.steps == sum(chunk.steps for chunk in result.chunks)
        assert result.receipt.details.get("text", "") == "".join(getattr(chunk, "text", "") for chunk in result.chunks)
        if whole:
            break
    assert result.receipt.steps == 2


class Scripted:
    workload, request = "text", None

    def __init__(self, script):
        self.run = script


@pytest.mark.parametrize("name", ["speech", "text", "video"])
def test_a_short_request_that_arrives_during_a_long_one_ends_first(service, job, name):
    if name == "video":
        pytest.importorskip("av")
    long = started(service.start(replace(job(name, 3000), options=NONE)))
    long.read_ahead = 10**6
    short = Result.of(service.start(job(name, 3)))
    assert (short.receipt.steps, long.done.is_set()) == (3, False)
    long.cancel()
    receipt = Result.of(long).receipt
    assert (receipt.stop_reason, receipt.seed) == ("cancelled", 1)
    assert 0 < receipt.steps < 3000
    assert receipt.paused_ms > 0


def test_overlapped_requests_equal_their_solo_runs_and_count_only_their_own_work(service, job, tuned):
    pytest.importorskip("av")
    lengths = {"speech": 9, "text": 20, "video": 5}
    jobs = [job(name, steps, seed) for name, steps in lengths.items() for seed in (1, 2)]
    jobs += [job(name, steps, 3, NONE) for name, steps in lengths.items()]
    solo = [[Result.of(service.start(each)) for _ in range(2)][-1] for each in jobs]
    for _ in range(2):  # the first time, video's other slots capture their graphs
        handles = [service.start(each) for each in jobs]
        together = [Result.of(handle) for handle in handles]
        assert [content(result) for result in together] == [content(result) for result in solo]
    assert [result.receipt.counters for result in together] == [result.receipt.counters for result in solo]
    assert all(result.receipt.paused_ms > 0 and result.receipt.peak_memory_mb is None for result in together[:-1])


def test_step_takes_a_list(workloads, job, device, tuned):
    engine, requests = runner_for(workloads["text"], device).engine, [job("text", 6, seed).request for seed in (1, 2)]
    with Tally().active():
        solo = [[event for event in engine.stream(each, tuned) if isinstance(event, Chunk)] for each in requests]
        sessions, events = [engine.open(each, tuned) for each in requests], [[], []]
    while not any(isinstance(event, Ending) for event in events[0]):
        events = [old + new for old, new in zip(events, engine.step(sessions, tuned), strict=True)]
    assert [[event for event in each if isinstance(event, Chunk)] for each in events] == solo


def test_a_full_queue_refuses_at_once_and_a_freed_slot_is_taken(workloads):
    service = Service(workloads, slots=1, queue=1)
    waiting, queued = (service.submit("speech", {"text": OPEN, "max_frames": 2}, "none") for _ in range(2))
    with pytest.raises(Overloaded, match="busy"):
        service.submit("speech", {"text": "Hi"})
    queued.feed(["Hi"])
    assert Result.of(service.submit("text", {"prompt": "Hi", "max_tokens": 2}, "none")).receipt.steps == 2
    assert not queued.done.wait(0.1)
    waiting.cancel()
    assert Result.of(queued).receipt.queue_ms >= 100
    assert (Result.of(waiting).receipt.steps, service.running) == (0, 0)


def test_sessions_that_wait_for_text_or_for_a_reader_are_not_stepped(workloads, job, monkeypatch):
    service, turns = Service(workloads), []
    starved = service.submit("speech", {"text": OPEN}, "none")
    starved.send("One two three ")
    stalled = service.start(job("text", 40, options=NONE))
    stalled.read_ahead = 8
    eventually(
        lambda: (
            stalled.stalled
            and [task.state for task in scheduler.shared().active]
            == [State.WAITING_FOR_INPUT, State.WAITING_FOR_READER]
        )
    )
    step = scheduler.Scheduler._step
    monkeypatch.setattr(
        scheduler.Scheduler, "_step", lambda self, group, **how: turns.extend(group) or step(self, group, **how)
    )
    other = service.start(job("text", 4, 2, NONE))
    assert Result.of(other).receipt.steps == 4
    assert {task.handle for task in turns} == {other}
    assert Result.of(stalled).receipt.steps == 40
    starved.cancel()
    assert Result.of(starved).receipt.steps == 3


def test_a_reader_who_has_stopped_does_not_keep_a_slot_from_others(workloads, job):
    service = Service(workloads, slots=1)
    stalled = service.start(job("text", 40, options=NONE))
    stalled.read_ahead = 4
    assert Result.of(service.start(job("text", 4, 2, NONE))).receipt.steps == 4
    assert Result.of(stalled).receipt.steps == 40


def test_a_comparison_has_the_gpu_to_itself_only_while_an_arm_is_timed(workloads, job, monkeypatch):
    service, turns, step = Service(workloads), [], scheduler.Scheduler._step

    def watched(self, group, **how):
        turns.append((isinstance(group[0].job, StreamJob), any(task.clock.timing for task in self.active)))
        step(self, group, **how)

    monkeypatch.setattr(scheduler.Scheduler, "_step", watched)
    with started(service.start(job("speech", 3000, options=NONE))):
        since = len(turns)
        *_, report = service.start(Compare("text", job("text", 4).request, NONE, NONE, 1))
    during = turns[since:]
    assert report.context.rounds >= 4
    assert (False, True) in during
    assert (True, True) not in during
    first, last = during.index((False, True)), len(during) - during[::-1].index((False, True))
    assert (True, False) in during[first:last]


def test_jobs_that_hold_a_tally_across_their_yields_keep_their_own_counts(workloads):
    both = threading.Event()

    def counting(name):
        def script(runner):
            with Tally().active() as own:
                while not (both.is_set() and own.counts[name] > 5):
                    tally.count(name)
                    yield Step()
            yield set(own.counts), clock.current().crowded

        return Scripted(script)

    handles = [Service(workloads).start(counting(name)) for name in "ab"]
    eventually(lambda: len(scheduler.shared().active) == 2)
    both.set()
    assert [list(handle) for handle in handles] == [[({"a"}, True)], [({"b"}, True)]]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError(MIG_FULL)])
def test_a_full_gpu_evicts_the_least_recently_used_and_the_stream_goes_on(service, job, error, monkeypatch):
    """It strikes in mid-stream. The stream is made again, and its reader sees each chunk once."""
    eventually(lambda: not scheduler.shared().active)
    monkeypatch.setattr(scheduler.shared(), "residency", type(scheduler.shared().residency)())
    video = job("video", 1)
    video = replace(video, request=replace(video.request, steady=True))
    jobs = {"video": video, "text": job("text", 5), "speech": job("speech", 9)}
    solo = {name: Result.of(service.start(each)) for name, each in jobs.items()}
    engines = {name: weakref.ref(service.runners.peek(service.workloads[name]).engine) for name in jobs}
    begin, calls = Vocoder.begin, []

    def failing(*args, **labels):
        calls.append(None)
        if len(calls) == 3:
            raise type(error)(*error.args)
        return begin(*args, **labels)

    monkeypatch.setattr(Vocoder, "begin", failing)
    again = Result.of(service.start(jobs["speech"]))
    assert (content(again), again.receipt.counters["fusion"]) == (
        content(solo["speech"]),
        solo["speech"].receipt.counters["fusion"],
    )
    assert {name for name, engine in engines.items() if engine() is None} == {"video"}


def test_models_codecs_and_whatever_a_job_built_are_all_evicted_and_come_back_the_same(service, job):
    class Whisper: ...

    cache, speech, kept = Cache("upload"), job("speech", 5), []

    def listen(runner):
        yield kept.append(weakref.ref(cache.get("whisper", Whisper))) or "heard"

    def greedy(runner):
        raise torch.OutOfMemoryError

    solo = Result.of(service.start(speech))
    list(service.start(Scripted(listen)))
    engine = service.runners.peek(service.workloads["speech"]).engine
    kept += [weakref.ref(part) for part in (engine, engine.vocoder.codec, engine.loop.variants[speech.options])]
    del engine
    with pytest.raises(RunError, match="too little free memory"):
        list(service.start(Scripted(greedy)))
    gc.collect()
    assert [held() for held in kept] == [None] * 4
    again = Result.of(service.start(speech))
    assert (content(again), "upload" in again.receipt.setup) == (content(solo), True)


def test_a_request_that_has_no_room_beside_another_waits_for_it(workloads):
    service = Service(workloads)
    other = service.submit("speech", {"text": OPEN}, "none")

    def script(runner):
        if not other.done.is_set():
            raise torch.OutOfMemoryError
        yield "served"

    handle = service.start(Scripted(script))
    eventually(lambda: any(task.after for task in scheduler.shared().queued))
    other.cancel()
    assert list(handle) == ["served"]


def test_a_transform_that_ran_out_of_memory_is_tried_again():
    outcomes = [RuntimeError(MIG_FULL), torch.nn.Identity()]

    def transform(model):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise Unavailable("the check could not run") from outcome
        return outcome

    variants = Variants(torch.nn.ReLU(), fusion=transform)
    with pytest.raises(RuntimeError, match="NVML"):
        variants[Options(fusion=True)]
    assert isinstance(variants[Options(fusion=True)], torch.nn.Identity)


def test_input_and_cancellation_cross_a_gpu_call_whose_arguments_are_pickled(workloads):
    service = Service(workloads)
    remote = RemoteService(workloads, lambda job: service.run(pickle.loads(pickle.dumps(job)), pulse=0.05))
    given = {"seed": 1, "max_frames": 8}
    whole = Result.of(service.submit("speech", {"text": "Hi there.", "stream_text": True, **given}, "none"))
    handle = remote.submit("speech", {"text": OPEN, **given}, "none")
    for piece in (*"Hi there.", END):
        handle.send(piece)
    np.testing.assert_array_equal(Result.of(handle).audio, whole.audio)

    handle = remote.submit("speech", {"text": OPEN}, "none")
    handle.send("One two ")
    started(handle).cancel()
    assert Result.of(handle).receipt.stop_reason == "cancelled"
    assert (service.running, remote.running) == (0, 0)


@pytest.mark.gpu
def test_sixteen_callers_each_hear_sound_before_any_of_them_has_finished():
    speech, options = Speech("seeded"), Options.parse("fp8,fusion,steady_graph,predictor_graph")
    service = Service({"speech": speech})
    jobs = [StreamJob("speech", fixed(speech.request("Hello there.", seed=seed), 125), options) for seed in range(16)]
    solo = [Result.of(service.start(each)).audio for each in jobs]
    handles = [service.start(each) for each in jobs]
    eventually(lambda: any(handle.done.is_set() for handle in handles))
    order = [any(isinstance(event, Delivery) for event in list(handle._events)) for handle in handles]
    assert order == [True] * 16
    for handle, expected in zip(handles, solo, strict=True):
        np.testing.assert_array_equal(Result.of(handle).audio, expected)
