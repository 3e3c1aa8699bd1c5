"""Pipelines, with children that are real speech."""

import asyncio
import math
from dataclasses import dataclass

import pytest

from tests.helpers import NONE, Result, eventually, fixed
from zerostream import RunError
from zerostream.core.parameters import OPEN
from zerostream.core.pipeline import Pipeline
from zerostream.core.state import Priority
from zerostream.serving import pipelines
from zerostream.serving.service import Service
from zerostream.workloads.speech import Speech

SPEECH = Speech("seeded-tiny")
SHORT, WAITING = fixed(SPEECH.request("Hi.", seed=1), 2), SPEECH.request(OPEN)


@dataclass
class Scripted(Pipeline):
    script: object
    workload, request, gpu_seconds = "speech", None, None

    async def serve(self, scope):
        await self.script(scope)


def test_children_are_admitted_by_priority_and_then_by_deadline_and_none_is_refused():
    terms = {"background": (Priority.BACKGROUND, 0), "late": (Priority.LIVE, math.inf), "soon": (Priority.LIVE, 1)}

    async def script(scope):
        async def report(name, child):
            await scope.emit((name, [event async for event in child][-1].steps))

        blocker = scope.start("speech", WAITING, NONE)
        children = {name: scope.start("speech", SHORT, NONE, *each) for name, each in terms.items()}
        blocker.cancel()
        await asyncio.gather(*(report(*each) for each in children.items()))

    service = Service({"speech": SPEECH}, slots=1, queue=0)
    assert list(service.start(Scripted(script))) == [("soon", 2), ("late", 2), ("background", 2)]


@pytest.mark.parametrize("ending", ["is cancelled", "fails", "returns", "hangs"])
def test_no_child_outlives_its_pipeline(ending, monkeypatch):
    monkeypatch.setattr(pipelines, "GRACE_SECONDS", 0.1 if ending == "hangs" else 600)

    async def script(scope):
        await scope.emit(scope.start("speech", WAITING, NONE))
        async for message in scope.messages():
            if message == "fails":
                raise RunError("It broke.")
            return
        if ending == "hangs":
            await asyncio.Event().wait()

    service = Service({"speech": SPEECH})
    handle = service.start(Scripted(script))
    child = next(handle)
    handle.send(ending) if ending in ("fails", "returns") else handle.cancel()
    assert Result.of(child).receipt.stop_reason == "cancelled"
    eventually(lambda: not service.running and handle.done.is_set())
    assert isinstance(handle.error, RunError) == (ending == "fails")
