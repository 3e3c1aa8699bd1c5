"""A batched stream has one result whoever shares its steps: tiny on a CPU, and at 1.7B on a GPU."""

import random
import zlib
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch

from optim import Options, Tally
from optim.batching import plan
from optim.batching.buckets import bucket
from tests.helpers import NONE, fixed, run, runner_for, snr_db
from zerostream.core.errors import Overloaded, RunError
from zerostream.core.events import Chunk, Delivery, Ending
from zerostream.core.parameters import END, OPEN
from zerostream.serving.runner import Run
from zerostream.workloads import batch
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech import batch as speech_batch
from zerostream.workloads.speech.codec.model import CodecState
from zerostream.workloads.text import Text

GRAPHS = "steady_graph,predictor_graph"
# For logits with a deviation of 1 and a relative error e, the KL is e² / 2. BF16 rounds by 0.16% some 560 times in
# the two paths' 28 layers, so e < 4%. FP8 weights (2.7% each) get the product's own limit, and twice that with FP8
# activations too. An int8 weight's error has a tenth of that variance, and comes on top of BF16's.
MAX_KL = {"float32": 1e-8, "bfloat16": 2e-3, "int8": 4e-3, "fp8": 0.02, "fp8_activations": 0.04}


class Served:
    def __init__(self, kind, device, model=None):
        self.workload = kind(model or ("seeded-1.7b" if device.type == "cuda" else "seeded-tiny"))
        self.runner, self.on_gpu = runner_for(self.workload, device), device.type == "cuda"
        with torch.no_grad():
            if kind is Text and self.on_gpu:  # logits with a deviation of 1, as the tiny model's and speech's have
                network = self.workload.network[0]
                network.decoder.norm.weight /= network.table[:1000].float().norm(dim=1).mean()
            self.engine = self.runner.engine

    def options(self, names):
        return Options.parse(f"{names},{GRAPHS}" if self.on_gpu else names)

    def request(self, steps=8, text="Hello there.", **given):
        limit = "max_frames" if isinstance(self.workload, Speech) else "max_tokens"
        return self.workload.request(text, **{limit: steps, "path": "batched", "seed": 1, **given})

    def stranger(self, chance):
        given = {"temperature": chance.choice([0, 0.7, 1.5]), "top_p": chance.choice([0.8, 1]), "top_k": 20}
        if isinstance(self.workload, Speech):
            given |= {"speaker": chance.choice(["ryan", "eric"]), "stream_text": chance.random() < 0.5}
        words = "word " * chance.randint(1, 30 if self.on_gpu else 2)
        return self.request(chance.randint(1, 24 if self.on_gpu else 4), words, seed=chance.randrange(99), **given)

    def among(self, request, options, others=0, meddle=lambda step, session, live: None):
        """Its events. The others end, are cancelled and are replaced, and any session may miss a step."""
        engine, chance, events = self.engine, random.Random(others), []
        live = [engine.open(self.stranger(chance), options) for _ in range(others)]
        live.append(session := engine.open(request, options))
        for step in range(500):
            meddle(step, session, live)
            chance.shuffle(live)
            group = [each for each in live if not each.waiting and (not others or chance.random() < 0.9)]
            for each, happened in zip(group, engine.step(group, options) if group else [], strict=True):
                ended = any(isinstance(event, Ending | Exception) for event in happened)
                if each is session:
                    events += happened
                elif ended or chance.random() < 0.05:
                    engine.close(each)
                    live[live.index(each)] = engine.open(self.stranger(chance), options)
            if events and isinstance(events[-1], Ending | Exception):
                break
        for each in live:
            engine.close(each)
        return events


def bits(events):
    assert isinstance(events[-1], Ending), events[-1]
    chunks = [event for event in events if isinstance(event, Chunk)]
    # Sums of the samples' bytes, as pytest takes minutes to show how two long strings differ.
    return [getattr(c, "text", None) or (c.steps, zlib.crc32(getattr(c, "samples", b""))) for c in chunks]


def skip_extras(served, names):
    if "fp8_activations" in names and isinstance(served.workload, Speech):
        pytest.skip("only chat has it")


@pytest.fixture(scope="module", params=[Speech, Text])
def served(request, device):
    return Served(request.param, device)


@pytest.mark.parametrize("names", ["fusion", "fusion,fp8", "", "fusion,fp8,fp8_activations"])
def test_a_stream_is_bit_identical_alone_and_among_others_who_come_and_go(served, names):
    skip_extras(served, names)
    options = served.options(names)
    request = fixed(served.request(repetition_penalty=1.3), 40 if served.on_gpu else 5)
    alone = bits(served.among(request, options))
    assert alone != bits(served.among(replace(request, seed=2), options))
    for others in (2, 17, 200) if served.on_gpu else (2, 9) if names == "fusion" else (2,):
        assert bits(served.among(request, options, others)) == alone, others
    assert len(served.engine.batch(options).free) == batch.SLOTS
    assert not served.engine.batch(options).paging.pool.holders


def test_a_prompt_fed_in_pieces_changes_nothing(served, monkeypatch):
    options, request = served.options("fusion"), pad_prompt(served, fixed(served.request(), 6), 125)
    whole = bits(served.among(replace(request, cache_salt="whole"), options))
    monkeypatch.setattr(plan.Plan, "room", property(lambda self: max(0, 23 - self.rows)))
    assert bits(served.among(replace(request, cache_salt="cut"), options)) == whole


@pytest.mark.parametrize("names", ["fusion,fp8", "fusion,fp8,fp8_activations"])
def test_a_stream_is_bit_identical_with_the_cache_cold_warm_partly_evicted_and_shared(served, names):
    skip_extras(served, names)
    options, length = served.options(names), 1200 if served.on_gpu else 200
    request = replace(pad_prompt(served, fixed(served.request(), 20 if served.on_gpu else 2), length), cache_salt=names)
    pool, whole_pages = served.engine.batch(options).paging.pool, (length - 16) // 64 * 64

    def served_alone(request):
        events = served.among(request, options)
        return bits(events), events[-1].details["cached_tokens"]

    cold, found = served_alone(request)
    assert found == 0
    warm, found = served_alone(request)
    assert warm == cold
    assert whole_pages <= found < length
    assert served_alone(replace(request, cache_salt="mine" + names)) == (cold, 0)
    served_alone(request)
    pool.most_idle = 1
    pool.release([])
    assert served_alone(request) == (cold, 64)

    crowd = [replace(request, seed=seed, cache_salt="crowd" + names) for seed in range(1, 202)]
    if not served.on_gpu:  # the others take one step each, or a CPU would need minutes
        del crowd[201 if isinstance(served.workload, Text) else 12 :]
        crowd[1:] = [fixed(each, 1) for each in crowd[1:]]
    sessions = [served.engine.open(each, options) for each in crowd[:5]]  # these find the cache cold
    events = together(served, sessions, options, crowd[5:])
    assert bits(events[0]) == cold
    assert min(each[-1].details["cached_tokens"] for each in events[5:]) >= whole_pages
    assert not pool.holders


def together(served, sessions, options, later=()):
    """Each one's events, when all are stepped until they end. The `later` requests join after three steps."""
    events = {session: [] for session in sessions}
    for step in count():
        if step == 3:
            events |= {served.engine.open(request, options): [] for request in later}
        live = [each for each, seen in events.items() if not (seen and isinstance(seen[-1], Ending | Exception))]
        if not live and step >= 3:
            break
        for session, happened in zip(live, served.engine.step(live, options) if live else [], strict=True):
            events[session] += happened
    for session in events:
        served.engine.close(session)
    return list(events.values())


def test_the_ways_of_a_crowded_batch_change_nothing(served, monkeypatch):
    options = served.options("fusion")
    requests = [fixed(served.request(), steps) for steps in (1, 4)]
    alone = [bits(served.among(request, options)) for request in requests]
    monkeypatch.setattr(speech_batch, "MAX_AWAITED_STREAMS", 0)
    monkeypatch.setattr(speech_batch, "PREBUFFER", {0: 3})
    assert [bits(served.among(request, options, 2)) for request in requests] == alone


@pytest.mark.parametrize("asked", [False, True], ids=["in a crowd", "by request"])
@pytest.mark.parametrize(("prebuffer", "first"), [(1, [1]), (3, [1, 2]), (7, [1, 2, 4]), (99, [1, 2, 4, 2])])
def test_the_first_sound_waits_until_there_is_enough_of_it(monkeypatch, asked, prebuffer, first):
    monkeypatch.setattr(speech_batch, "PREBUFFER", {0: 0 if asked else prebuffer, 1: 50})
    served = Served(Speech, torch.device("cpu"))
    request = replace(fixed(served.request(), 9), prebuffer=prebuffer * asked)
    served.runner.open(record := Run(Tally(), request=request, options=Options.parse("fusion")))
    steps = (served.runner.step([record])[0] for _ in range(20))
    assert next(filter(None, ([e.chunk.steps for e in events if isinstance(e, Delivery)] for events in steps))) == first


def test_padding_a_step_to_its_bucket_changes_nothing(served, monkeypatch):
    options, request = served.options("fusion"), fixed(served.request(), 3)
    alone = bits(served.among(request, options))
    for module in (plan, batch):
        monkeypatch.setattr(module, "bucket", lambda rows, device: bucket(rows, torch.device("cuda")))
    assert bits(served.among(request, options, 2)) == alone


def pad_prompt(served, request, rows):
    if isinstance(served.workload, Text):
        return replace(request, prompt=(request.prompt * rows)[:rows])
    segment = request.segments[0]
    tokens = (segment.tokens * rows)[: rows - len(request.prompt) + len(segment.tokens)]
    return replace(request, segments=(replace(segment, tokens=tokens),))


def test_a_nan_fails_its_own_stream_and_no_other_nor_the_next_in_its_slot(served):
    options, request = served.options("fusion"), fixed(served.request(), 6)
    alone = bits(served.among(request, options))

    def poison(own):
        def meddle(step, session, live):
            for each in live:
                if step == 2 and (each is session) == own:
                    for page in each.batch.paging.pages[each.slot]:
                        each.batch.paging.pool[page].fill_(torch.nan)

        return meddle

    failure = served.among(request, options, 2, poison(True))[-1]
    assert isinstance(failure, RunError)
    assert "not finite" in str(failure)
    assert bits(served.among(request, options, 3, poison(False))) == alone


@pytest.mark.parametrize("where", ["its settings", "its tokens"])
def test_an_error_in_one_row_never_reaches_its_batch(served, where):
    options, request = served.options("fusion"), fixed(served.request(), 6)
    alone, bad = bits(served.among(request, options)), fixed(served.request(seed=2), 6)
    if where == "its settings":
        object.__setattr__(bad.sampling, "temperature", 10**400)  # which the checks would refuse
    sessions = [served.engine.open(each, options) for each in (request, bad)]
    if where == "its tokens":
        sessions[1].take = lambda token: float(10**400)
    good, failed = together(served, sessions, options)
    assert bits(good) == alone
    assert isinstance(failed[-1], OverflowError)


@pytest.mark.parametrize("names", ["", "fusion", "fusion,fp8", "fusion,int8", "fusion,fp8,fp8_activations"])
def test_it_stays_close_to_the_one_row_baseline_and_its_receipt_is_true(served, names):
    skip_extras(served, names)
    options, request = served.options(names), fixed(served.request(), 33 if served.on_gpu else 5)
    baseline = served.engine.trace(replace(request, path="single"), NONE)
    trace = served.engine.trace(request, options, baseline)
    assert torch.equal(trace.choices, baseline.choices)
    kl = served.engine.fidelity(baseline, trace).kl
    print(f"{served.workload.name}, {options}: KL {kl:.2g}")
    if isinstance(served.workload, Speech) and options.int8:
        assert kl < MAX_KL["fp8"]  # its logits come through two decoders
    else:
        assert kl < MAX_KL[names.rpartition(",")[2] if "8" in names else served.runner.placement.dtype]
    receipt = run(served.runner, request, replace(options, aoti=True)).receipt
    assert receipt.details["kernel_path"] == "batched"
    assert receipt.engaged == [name for name in options.names if name not in served.workload.inapplicable]
    assert "batched path has no package" in receipt.skipped["aoti"]
    assert bool(receipt.counters.get("fusion")) == options.fusion


def test_the_front_end_chooses_the_path_and_neither_a_seed_nor_the_load_does(served):
    asked = [served.request(path="auto", seed=seed) for seed in (None, None, 1)]
    asked += [replace(each, shared=True) for each in (*asked, served.request(path="single"))]
    sessions = [served.engine.open(request, NONE) for request in asked]
    assert [session.request.path for session in sessions] == ["single"] * 3 + ["batched"] * 3 + ["single"]
    for session in sessions:
        served.engine.close(session)


def test_streams_are_taken_only_while_there_is_memory_for_them(served, monkeypatch):
    monkeypatch.setattr(batch.Batch, "allowed_bytes", lambda self: 0)
    first = served.engine.open(served.request(), NONE)
    with pytest.raises(Overloaded):
        served.engine.open(served.request(), NONE)
    served.engine.close(first)
    served.engine.close(served.engine.open(served.request(), NONE))


def test_a_prompt_that_another_stream_holds_needs_no_more_memory(served, monkeypatch):
    if isinstance(served.workload, Speech):
        pytest.skip("its prompts are too short to matter")
    request, engine = pad_prompt(served, fixed(served.request(), 9), 650), served.engine
    live, shared = [engine.open(request, NONE)], engine.batch(NONE)
    engine.step(live, NONE)
    room = 15 * shared.decoder.new_cache(1).nbytes + 3 * shared.own_bytes
    monkeypatch.setattr(batch.Batch, "allowed_bytes", lambda self: room)
    with pytest.raises(Overloaded):
        engine.open(replace(request, cache_salt="mine"), NONE)
    together(served, live + [engine.open(request, NONE) for _ in range(2)], NONE)


def test_the_sound_is_that_of_the_plain_codec(served):
    if isinstance(served.workload, Text):
        pytest.skip("only speech has a codec")
    result = run(served.runner, fixed(served.request(), 90 if served.on_gpu else 9), served.options("fusion"))
    assert [chunk.steps for chunk in result.chunks][:3] == [1, 2, 4]
    codec = served.engine.vocoder.codec
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = codec.decode(served.engine.upload(result.codes), CodecState(codec)).clamp(-1, 1).cpu().numpy()
    print(f"{snr_db(result.audio, expected):.1f} dB")
    assert snr_db(result.audio, expected) > (45 if served.on_gpu else 70)


@pytest.fixture(scope="module")
def designed():
    return Served(Speech, torch.device("cpu"), "seeded-tiny-design")


def test_segments_of_a_designed_voice_follow_the_one_row_path(designed):
    request = designed.request(50, "Hi.", instruct="Calm.", temperature=0)
    request = replace(request, segments=(replace(request.segments[0], cap=3),) * 2)
    batched, single = (run(designed.runner, replace(request, path=path)) for path in ("batched", "single"))
    np.testing.assert_array_equal(batched.codes, single.codes)
    assert [(c.status, c.segment, c.cut) for c in batched.chunks] == [
        (c.status, c.segment, c.cut) for c in single.chunks
    ]
    assert batched.receipt.details["segment_frames"] == single.receipt.details["segment_frames"] == [3, 3]


def test_text_that_trickles_in_sounds_like_the_whole(designed):
    text, given = "One two three four five.", {"instruct": "Calm.", "stream_text": True}
    pieces = [*text, END]

    def trickle(step, session, live):
        if pieces and session.waiting:
            session.send(pieces.pop(0))

    whole = bits(designed.among(designed.request(7, text, **given), NONE))
    assert bits(designed.among(designed.request(7, OPEN, **given), NONE, 0, trickle)) == whole
    assert len(pieces) < len(text) / 2
