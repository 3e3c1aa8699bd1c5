import asyncio
import gc
import io
import re
import subprocess
import sys
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zerostream
from tests.helpers import ROOT
from zerostream.frontends.cli import main


@pytest.fixture(scope="module")
def speech():
    return zerostream.load("speech", "seeded-tiny")


@pytest.fixture(scope="module")
def text():
    return zerostream.load("text", "seeded-tiny")


def samples(stream):
    return np.concatenate([chunk.samples for chunk in stream])


def test_importing_is_light_and_using_it_imports_no_gradio():
    program = (
        "import sys, zerostream; assert 'torch' not in sys.modules\n"
        "list(zerostream.load('text', 'seeded-tiny').stream('Hi', max_tokens=2, use='none'))\n"
        "assert 'gradio' not in sys.modules\n"
        "left = zerostream.load('speech', 'seeded-tiny').stream('Hello. ' * 99, use='none'); next(left)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, timeout=300)  # and it ends cleanly


def test_it_gives_what_the_command_line_gives(speech, tmp_path):
    flags = ["--speaker", "ryan", "--seed", "1", "--max-frames", "4", "--top-k", "7", "--use", "fp8,fusion"]
    assert main(["speech", "Hello there.", "--model", "seeded-tiny", "--out", str(tmp_path / "a.wav"), *flags]) == 0
    stream = speech.stream("Hello there.", speaker="ryan", seed=1, max_frames=4, top_k=7, use="fp8,fusion")
    assert speech.join(stream)[44:] == (tmp_path / "a.wav").read_bytes()[-4 * 1920 * 2 :]
    assert (stream.receipt.engaged, stream.receipt.to_json()["seed"]) == (["fp8", "fusion"], 1)


def test_threads_and_coroutines_each_get_their_solo_result(text):
    def reply(seed):
        return text.join(text.stream("Hi", seed=seed, max_tokens=12, use="none"))

    async def awaited(seed):
        async with text.stream("Hi", seed=seed, max_tokens=12, use="none") as stream:
            return "".join([chunk.text async for chunk in stream])

    async def together():
        return await asyncio.gather(*map(awaited, range(6)))

    solo = [reply(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(reply, range(6))) == asyncio.run(together()) == solo
    assert len(set(solo)) == 6


def test_video_makes_a_file():
    av = pytest.importorskip("av")
    video = zerostream.load("video", "seeded-tiny")
    with av.open(io.BytesIO(video.join(video.stream("A river.", blocks=2, use="none")))) as file:
        assert len(list(file.decode(video=0))) == 21


def test_cancelling_leaving_a_block_and_dropping_a_stream_each_free_its_slot(speech):
    with speech.stream(zerostream.OPEN, use="none") as stream:
        stream.send("Hello there, my friend ")
        first = next(stream)
        with pytest.raises(RuntimeError, match="no receipt yet"):
            _ = stream.receipt
    assert (stream.receipt.stop_reason, list(stream)) == ("cancelled", [])
    assert stream.receipt.steps >= first.steps == 1

    dropped = speech.stream(zerostream.OPEN, use="none")._handle
    gc.collect()
    assert dropped.done.wait(60)
    assert speech.service.running == 0


def test_a_chat_models_reply_is_spoken_as_it_comes(speech, text):
    def reply():
        return (chunk.text for chunk in text.stream("Hi", seed=1, max_tokens=5, use="none"))

    async def spoken():
        async def pieces():
            async for chunk in text.stream("Hi", seed=1, max_tokens=5, use="none"):
                yield chunk.text

        return np.concatenate([chunk.samples async for chunk in speech.stream(pieces(), **given)])

    given = {"seed": 2, "max_frames": 12, "use": "none"}
    whole = samples(speech.stream("".join(reply()), stream_text=True, **given))
    np.testing.assert_array_equal(samples(speech.stream(reply(), **given)), whole)
    np.testing.assert_array_equal(asyncio.run(spoken()), whole)


def test_sound_starts_before_the_text_ends_and_a_failing_source_fails_its_stream(speech):
    heard = threading.Event()

    def pieces():
        yield "Hello "
        assert heard.wait(60)
        raise ConnectionError("the chat model went away")

    stream = speech.stream(pieces(), use="none")
    assert len(next(stream).samples) == 1920
    heard.set()
    with pytest.raises(ConnectionError, match="went away"):
        list(stream)


@pytest.mark.parametrize(
    ("workload", "given", "message"),
    [
        ("speech", {"text": 12}, "text must be a string, not int"),
        ("speech", {"text": b"Hi"}, "text must be a string, not bytes"),
        ("speech", {"text": "Hi", "instruct": 0}, "instruction must be a string"),
        ("speech", {"text": "Hi", "temperature": "hot"}, "temperature must be a number, not str"),
        ("speech", {"text": "Hi", "speeker": "ryan"}, "Unknown parameter 'speeker'"),
        ("speech", {"text": "Hi", "use": "warp"}, "Unknown switch"),
        ("speech", {"text": "Hi", "voice": "no-such-file"}, "cannot be read"),
        ("text", {"prompt": ["Hi"]}, "prompt must be a string, not list"),
        ("video", {"prompt": "A", "timeline": 4}, "timeline must be a string"),
    ],
)
def test_bad_input_is_refused_at_once_by_its_cause(workload, given, message):
    with pytest.raises(zerostream.RequestError, match=re.escape(message)):
        zerostream.load(workload, "seeded-tiny").stream(**given)


@pytest.mark.parametrize("pairs", [200, 40_000])
def test_no_text_field_is_normalised_or_tokenised_before_its_limits_are_checked(speech, text, monkeypatch, pairs):
    normalize, marks = unicodedata.normalize, "a" + "\u0301\u0316" * pairs
    monkeypatch.setattr(unicodedata, "normalize", lambda form, s: normalize(form, s) if len(s) < 400 else 1 / 0)
    video, recording = zerostream.load("video", "seeded-tiny"), ROOT / "examples" / "austen.wav"
    for attempt in (
        lambda: speech.stream(marks),
        lambda: list(speech.stream([marks], use="none")),
        lambda: speech.stream("Hi", instruct=marks),
        lambda: speech.stream("Hi", speaker=marks),
        lambda: speech.stream("Hi", reference=recording, reference_text=marks),
        lambda: text.stream(marks),
        lambda: video.stream(marks),
        lambda: video.stream("A", timeline=f"2: {marks}"),
    ):
        with pytest.raises(zerostream.RequestError, match=r"too long|combining marks in a row"):
            attempt()


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "stop_reason"),
        ("docs/python.md", "1920"),
        ("docs/video.md", "cut: A"),
        pytest.param("docs/text.md", "weather {'city': 'Oslo'}", marks=pytest.mark.slow),
        ("docs/conversation.md", "'speech': ["),
    ],
)
def test_the_documented_snippets_run_as_printed(page, printed, capsys):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    for snippet in filter(lambda snippet: "zerostream.load" in snippet, snippets):
        exec(snippet, {})
    assert printed in capsys.readouterr().out
