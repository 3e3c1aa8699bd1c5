import pickle
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import NONE, Result
from zerostream.core.errors import RequestError
from zerostream.core.events import Delivery
from zerostream.pipelines.narration.mixing import Stretcher
from zerostream.pipelines.narration.pipeline import Narration
from zerostream.serving.jobs import StreamJob
from zerostream.serving.remote import RemoteService
from zerostream.serving.service import Service
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.router import Router

for module in ("av", "sentencex"):
    pytest.importorskip(module)

LINES = "[pause:0s]".join(f"Line {number}." for number in range(8))


@pytest.fixture(scope="module")
def service():
    return Service({"speech": Router("seeded-tiny")})


def narration(service, text=LINES, **given):
    """Its lines are of 2 to 6 frames, so they do not end in order."""
    request = service.workloads["speech"].request(text, seed=1, **given)
    segments = tuple(replace(each, cap=6 - index % 5) for index, each in enumerate(request.segments))
    limit = given.get("max_frames", sum(each.cap for each in segments))
    return replace(request, segments=segments, max_steps=limit, chunk_frames=(1, 2))


def sessions(service, monkeypatch, edit=lambda request: request):
    """Records each session that is started, with how many were running."""
    started, handles, submit = [], [], Service.start_child

    def spy(self, workload, request, *terms):
        started.append((request, 1 + sum(handle.receipt is None for handle in handles)))
        handles.append(submit(self, workload, edit(request), *terms))
        return handles[-1]

    monkeypatch.setattr(Service, "start_child", spy)
    return started


def test_lines_come_out_in_order_as_each_would_sound_alone_whatever_the_window(service, monkeypatch):
    request = replace(narration(service, cast={"A": "ryan"}), fixed_length=True)
    alone = [Result.of(service.submit("speech", request.take(index), NONE)).audio for index in range(8)]
    for streams in (2, 50):
        started = sessions(service, monkeypatch)
        job = pickle.loads(pickle.dumps(Narration("speech", request, NONE, streams=streams)))
        result = Result.of(service.start(job))
        np.testing.assert_array_equal(result.audio, np.concatenate(alone))
        assert max(running for _, running in started) <= streams
        assert {each.path for each, _ in started} == {"batched"}
        assert (result.receipt.steps, result.receipt.seed, result.receipt.stop_reason) == (request.cap, 1, "end_token")
        monkeypatch.undo()


def test_a_narration_is_one_gpu_call(service):
    calls = []

    def gpu(job):
        calls.append(job)
        return service.run(pickle.loads(pickle.dumps(job)))

    result = Result.of(RemoteService(service.workloads, gpu).submit("speech", narration(service, "A. [pause:1s] B.")))
    assert (len(calls), len(result.audio)) == (1, 11 * 1920 + 24_000)
    assert result.receipt.details["audio_seconds"] == 1.88


def test_a_line_that_runs_away_is_tried_again_and_listed_if_it_still_does(service, monkeypatch):
    request = narration(service)
    again, always = request.take(3), request.take(7)

    def luck(line):  # a session of fixed length never runs away
        return replace(line, fixed_length=not (line == again or line.segments == always.segments))

    started = sessions(service, monkeypatch, luck)
    result = Result.of(service.start(Narration("speech", request, NONE, kept={})))
    details = result.receipt.details
    assert (details["retried_segments"], details["runaway_segments"], len(started)) == ([4, 8], [8], 10)
    assert (result.receipt.stop_reason, result.receipt.steps) == ("runaway_cap", request.cap)
    assert [note for note in result.receipt.notes if "end token" in note] == [
        "No end token came in segment 8 of 8, so speech there stopped at the cap."
    ]
    first_try = Result.of(service.submit("speech", replace(again, fixed_length=True, seed=again.seed), NONE)).codes
    assert not np.array_equal(np.concatenate([each.codes for each in result.chunks if each.segment == 4]), first_try)


def test_the_first_line_plays_before_it_has_ended_and_a_cancel_stops_them_all(service):
    with service.submit("speech", {"text": "A long opening line. " * 15 + LINES, "seed": 1}) as handle:
        first = next(event for event in handle if isinstance(event, Delivery))
    *_, receipt = handle
    assert (first.chunk.steps, first.chunk.segment, receipt.stop_reason) == (1, 1, "cancelled")
    assert receipt.details["runaway_segments"] == []
    for inner in list(service._handles):
        assert inner.cancelled
        assert inner.done.wait(30)


@pytest.mark.parametrize("kept", [None, {}, {0: 6}, {0: 6, 1: 5}])
def test_the_frame_limit_is_of_the_whole(service, monkeypatch, kept):
    started = sessions(service, monkeypatch)
    result = Result.of(service.start(Narration("speech", narration(service, max_frames=8), NONE, kept)))
    assert (result.receipt.stop_reason, result.receipt.details["segment_frames"]) == ("max_frames", [6, 2])
    assert "limit of 8 frames, in segment 2 of 8" in result.receipt.notes[-1]
    assert len({each.segments for each, _ in started}) <= 4
    if kept is None:
        assert (len(result.audio), result.chunks[-1].cut) == (8 * 1920, True)


def test_a_designed_narrator_continues_its_first_line_as_one_stream_would(service):
    request = narration(service, "One. [pause:0s] Two. [pause:0s] Three.", instruct="Low.", temperature=0)
    found = Result.of(service.submit("speech", request, NONE))
    stream = replace(request.voices[None], segments=request.segments, max_steps=request.max_steps)
    np.testing.assert_array_equal(found.codes, Result.of(service.submit("speech", stream, NONE)).codes)


def test_a_plain_string_is_one_session_with_the_same_frames_at_any_speed(service):
    given = {"text": "Hello there.\n\n# Yes", "seed": 1, "max_frames": 9}
    usual, quick = (Result.of(service.submit("speech", {**given, "speed": speed})) for speed in (1, 1.5))
    assert isinstance(service.job("speech", given, NONE), StreamJob)
    np.testing.assert_array_equal(quick.codes, usual.codes)
    assert len(quick.audio) == len(usual.audio) / 1.5
    assert [each.receipt.details["audio_seconds"] for each in (usual, quick)] == [0.72, 0.48]
    streamed = Result.of(service.submit("speech", {**given, "text": iter(["Hello ", "there."]), "speed": 2}))
    assert len(streamed.audio) == 9 * 1920 / 2


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.1, 4])
def test_speed_changes_the_length_and_not_the_pitch(speed):
    tone = (0.5 * np.sin(2 * np.pi * 220 * np.arange(25 * 1920) / 24_000)).astype(np.float32)
    pace = Stretcher(speed)
    parts = [pace.add(AudioChunk(5, part, None), index == 4).samples for index, part in enumerate(np.split(tone, 5))]
    found = np.concatenate(parts)
    np.testing.assert_array_equal(found, Stretcher(speed).add(AudioChunk(25, tone, None), True).samples)
    assert len(found) == round(len(tone) / speed)
    assert np.abs(np.fft.rfft(found)).argmax() * 24_000 / len(found) == pytest.approx(220, abs=3)


def test_a_string_in_the_cast_is_never_opened(service, tmp_path):
    (tmp_path / "a.txt").write_text("A=ryan")
    for given, cause in [
        ({"cast": {"A": str(tmp_path / "a.txt")}}, "Unknown speaker"),
        ({"say": str(tmp_path)}, "no '='"),
    ]:
        with pytest.raises(RequestError, match=cause):
            service.submit("speech", {"text": "A: Hi.", **given})


def test_a_whole_book_is_taken_and_asks_for_less_gpu_time_than_its_lines_in_turn(service, tmp_path):
    router = service.workloads["speech"]
    (tmp_path / "a.txt").write_text(("The keeper counted the ships each night. " * 9 + "\n\n") * 5500)
    assert sum(len(line.text) for line in router.rehearse(router.parameters(file=tmp_path / "a.txt")).lines) > 2_000_000
    (tmp_path / "a.txt").write_text(("The keeper counted the ships each night. " * 9 + "\n\n") * 54)
    request = router.request(file=tmp_path / "a.txt")
    assert service.gpu_seconds(service.job("speech", request, NONE)) < router.gpu_seconds(request, NONE) / 5
