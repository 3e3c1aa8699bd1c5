"""Who is admitted and who is stepped, with an engine whose steps take a known time on a simulated clock."""

import time
from dataclasses import replace

import pytest

from tests.helpers import NONE, fixed, runner_for
from zerostream.core.engine import Engine, Session
from zerostream.core.errors import Overloaded
from zerostream.core.events import Chunk, Ending, Step
from zerostream.core.handle import Handle
from zerostream.core.requests import Request
from zerostream.core.state import Priority
from zerostream.core.workload import Workload
from zerostream.serving import scheduler, tasks
from zerostream.serving.jobs import StreamJob
from zerostream.serving.tasks import StreamTask, Terms
from zerostream.workloads.text import Text


class World(Workload, Engine):
    """A step takes `cost(streams)` seconds, and makes 80 ms for each. There is memory for `room` sessions."""

    name, step_name, step_seconds, model, weights, slots = "world", "frame", 0.08, "world", "trained", 1000
    load = join = example = gpu_seconds = trace = lambda self: None

    def __init__(self, monkeypatch, cost, width=None, room=1000):
        self.cost, self.width, self.room, self.now = cost, width, room, 0.0
        self.most = self.opened = self.underruns = 0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)
        monkeypatch.setattr(scheduler.Scheduler, "_serve", lambda self: None)
        self.scheduler, self.runner, self.handles = scheduler.Scheduler(), runner_for(self), []
        self.runner.load()

    def start(self, device, dtype, store):
        return self

    def open(self, request, options):
        if self.opened == self.room:
            raise Overloaded("No room.")
        session = Session(request, options)
        session.batch, session.width, session.made, session.dry_at = self.width, self.width, 0, None
        self.opened += 1
        self.most = max(self.most, self.opened)
        return session

    def step(self, sessions, options):
        assert len(sessions) <= (self.width or 1)
        self.now += self.cost(len(sessions))
        for session in sessions:
            self.underruns += self.now > (session.dry_at or self.now)
            session.made, session.dry_at = session.made + 1, (session.dry_at or self.now) + 0.08
        return [[Step(), Chunk(1), *[Ending("end")] * (each.made == each.request.max_steps)] for each in sessions]

    def close(self, session):
        self.opened -= 1

    def serve(self, arrivals, queue=None, steps=40, promised=(), prebuffer=0):
        """Each request's seed is its number. The `promised` are due as they come, and have the `prebuffer`."""
        arrivals = list(arrivals)
        while arrivals or self.scheduler.active or self.scheduler.queued:
            while arrivals and arrivals[0] <= self.now:
                request, terms = Request(seed=len(self.handles), max_steps=steps), Terms(1000, queue)
                at = arrivals.pop(0)
                if request.seed in promised:
                    request = replace(request, prebuffer=prebuffer)
                    terms = replace(terms, priority=Priority.PROMISED, deadline=at)
                self.handles.append(Handle())
                self.scheduler.add(StreamTask(StreamJob("world", request, NONE), self.runner, self.handles[-1], terms))
            if not self.scheduler._turn():
                self.now += 0.001
        return [handle.error for handle in self.handles]


@pytest.mark.parametrize(
    ("cost", "width", "sustained"), [(lambda n: 0.002, None, 12.5), (lambda n: 0.004 + n / 4000, 16, 50)]
)
def test_twice_the_sustainable_load_is_refused_and_nobody_admitted_runs_dry(monkeypatch, cost, width, sustained):
    world = World(monkeypatch, cost, width)
    errors = world.serve([index / (2 * sustained) for index in range(int(16 * sustained))], queue=4)
    refused = [error for error in errors if error]
    assert all(isinstance(error, Overloaded) for error in refused)
    assert 0.2 < len(refused) / len(errors) < 0.55
    assert world.underruns == 0
    assert world.most > 2 * sustained
    assert max(handle.receipt.queue_ms for handle in world.handles if handle.receipt) < 3000


def test_without_the_limit_they_would_run_dry(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_LOAD", 1e9)
    world = World(monkeypatch, lambda n: 0.002)
    world.serve([index / 25 for index in range(200)])
    assert world.underruns > 0


class Mixed(World):
    """The first session sounds after 1, 3, 5... steps. The others are silent until they end, as transcripts are."""

    listener = None

    def step(self, sessions, options):
        (session,), self.now = sessions, self.now + 0.01
        self.listener, session.made = self.listener or session, session.made + 1
        events = [Step()]
        if session is self.listener and session.made % 2:
            frames = min(session.made, 2)
            self.underruns += self.now > (session.dry_at or self.now)
            session.dry_at = max(session.dry_at or 0, self.now) + frames * 0.08
            events.append(Chunk(frames))
        return [events + [Ending("end")] * (session.made == session.request.max_steps)]


@pytest.mark.parametrize("promised", [(), range(6)], ids=["requests", "calls"])
@pytest.mark.parametrize(("margin", "dry"), [(tasks.MARGIN, False), (0, True)])
def test_a_listener_is_stepped_in_time_among_streams_that_are_all_due_at_once(monkeypatch, margin, dry, promised):
    monkeypatch.setattr(tasks, "MARGIN", margin)
    world = Mixed(monkeypatch, None)
    assert world.serve([0] * 6, promised=promised) == [None] * 6
    assert bool(world.underruns) == dry


class Writer(Mixed):
    """The first session writes a token at each step."""

    step_seconds = None

    def step(self, sessions, options):
        (session,), self.now = sessions, self.now + 0.005
        self.listener, session.made = self.listener or session, session.made + 1
        if session is self.listener and session.made == 6:
            self.sixth_at = self.now
        return [[Step(), *[Chunk(1)] * (session is self.listener), *[Ending("end")] * (session.made == 40)]]


def test_a_replys_first_words_keep_their_turns_so_that_speech_is_not_left_waiting_for_them(monkeypatch):
    world = Writer(monkeypatch, None)
    world.serve([0] * 3)
    assert world.sixth_at <= 6 * 3 * 0.005 + 1e-9


class Turns(World):
    """Each step takes 2 ms and writes a token. `order` has whose step each was."""

    step_seconds = None

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch, lambda n: 0.002)
        self.order = []

    def step(self, sessions, options):
        self.order.append(sessions[0].request.seed)
        return super().step(sessions, options)


def test_the_turns_of_calls_are_finished_oldest_first_and_before_other_new_streams(monkeypatch):
    world = Turns(monkeypatch)
    world.serve([0.001, 0.002, 0.003], steps=16, promised={0, 1}, prebuffer=17)
    assert world.order == [0] * 16 + [1] * 16 + [2] * 16


def test_a_long_turn_of_a_call_starves_nobody(monkeypatch):
    world = Turns(monkeypatch)
    world.serve([0.001, 0.002], steps=500, promised={0}, prebuffer=501)
    assert world.order.index(1) * 0.002 < 0.1


@pytest.mark.parametrize(
    ("length", "cached", "frames"), [(20, False, 4), (1000, False, 4), (1500, False, 9), (1500, True, 4)]
)
def test_only_a_prompt_of_several_pieces_waits_for_a_listener_with_time_in_hand(monkeypatch, length, cached, frames):
    """The listener has 4 frames, or 0.3 s, as a real chat begins. It takes 9 to be half a second from being due."""
    world, text = World(monkeypatch, lambda n: 0.002), Text("seeded-tiny")
    (runner := runner_for(text)).load()
    request = replace(
        fixed(text.request("Hi", path="batched", seed=0), 1), prompt=tuple(n % 200 for n in range(length))
    )

    def chat():
        world.scheduler.add(StreamTask(StreamJob("text", request, NONE), runner, handle := Handle(), Terms(8, None)))
        while not handle.done.is_set():
            world.scheduler._turn()
        return handle.receipt

    if cached:
        chat()
    listener = StreamTask(
        StreamJob("world", Request(seed=0, max_steps=40), NONE), world.runner, Handle(), Terms(8, None)
    )
    world.scheduler.add(listener)
    while listener.delivered < 4:
        world.scheduler._turn()
    assert bool(chat().details["cached_tokens"]) == cached
    assert listener.delivered == frames


def test_a_machine_slower_than_real_time_still_shares_itself(monkeypatch):
    world = World(monkeypatch, lambda n: 0.5)
    assert world.serve(range(12)) == [None] * 12
    assert world.most == scheduler.ALWAYS_ADMITTED


def test_those_for_whom_there_is_no_memory_wait_their_turn(monkeypatch):
    world = World(monkeypatch, lambda n: 0.004, 16, room=3)
    assert world.serve([0] * 10, steps=5) == [None] * 10
    assert world.most == 3
