"""The Stream panel in Chromium, fed by a double at a GPU's pace."""

import io
import re
import time
import wave
from pathlib import Path

import pytest

from tests.frontends.page.driving import (
    HOSTILE,
    IN_A_BROWSER,
    TOKEN_LIMIT,
    benchmark,
    box,
    click,
    downloaded,
    expect,
    fill,
    launched,
    part,
    run,
    shown,
    visiting,
)
from tests.helpers import eventually
from zerostream.frontends.page import runs
from zerostream.workloads.text import Text, chat

doubles = pytest.importorskip("benchmarks.doubles")
pytestmark = IN_A_BROWSER

SHORT = "Hello there, and welcome to the page."
LONG = " ".join(f"Sentence number {number} of this text is much like the others." for number in range(60))
"""About 220 s of speech."""


@pytest.fixture(scope="module")
def site():
    with launched({"speech": doubles.SpeechDouble(50, noise=False), "text": Text("seeded-tiny")}) as running:
        yield running


@pytest.fixture(autouse=True)
def pace(site):
    site.speech.pace.real_time, site.speech.pace.ended, site.speech.noise = 50, [], False
    yield site.speech.pace
    site.service.close()
    eventually(lambda: not site.service.running)


def speak(page, text):
    box(page, "Text").fill(text)
    click(page, "Speak")
    expect(part(page, "status")).to_contain_text("Streaming")


def receipt(page):
    """The seed and the frames."""
    said = page.locator("#speech-receipt").inner_text()
    return int(re.search(r"seed (\d+)", said)[1]), int(re.sub(r"\D", "", part(page, "made").inner_text()))


def from_api(client, text, seed, frames=None):
    return Path(client.predict(text, seed=seed, max_frames=frames, api_name="/speech")[0]).read_bytes()


def position(page):
    return float(part(page, "seek").input_value())


def test_a_long_text_is_sent_once_plays_without_gaps_shows_its_words_and_seeks(page, line, client, site):
    expect(box(page, "Text")).to_be_visible()
    page.wait_for_load_state("networkidle")
    before = line.carried
    speak(page, LONG)
    expect(part(page, "status")).to_have_text("Done.")
    carried, sound = line.carried - before, downloaded(page, "Download WAV")
    assert len(sound) < carried < 1.05 * len(sound) * 4 / 3
    assert len(page.evaluate("window.scheduled")) > 10
    assert benchmark.gaps(page) == 0

    segments = [segment.text for segment in site.speech.request(LONG).segments]
    expect(part(page, "words")).to_have_text(segments[0])
    assert part(page, "words").evaluate("words => words.scrollHeight <= words.clientHeight")
    bar = part(page, "seek")
    bar.click(position={"x": bar.bounding_box()["width"] - 14, "y": 10})
    expect(part(page, "words")).to_have_text(segments[-1])
    click(page, "Pause")
    paused = position(page)
    bar.press("ArrowLeft")
    assert position(page) == pytest.approx(paused - 5, abs=0.01)
    assert sound == from_api(client, LONG, receipt(page)[0])


def test_a_model_that_falls_behind_costs_few_pauses_and_no_sound(page, pace):
    pace.real_time = 0.5
    speak(page, SHORT)
    expect(part(page, "status")).to_have_text("Done.")
    assert 1 <= benchmark.gaps(page) <= 2
    assert sum(sound["seconds"] for sound in page.evaluate("window.scheduled")) == pytest.approx(
        receipt(page)[1] * 0.08
    )


def test_stop_gives_a_receipt_with_the_seed_and_the_next_press_is_never_lost(page, pace, client):
    pace.real_time = 4
    speak(page, LONG)
    run(page, "Stop", "Stopped.")
    expect(page.locator("#speech-receipt")).to_contain_text("stop: cancelled")
    (seed, frames), sound = receipt(page), downloaded(page, "Download WAV")
    assert len(pace.ended) == 1
    assert sound == from_api(client, LONG, seed, frames)

    speak(page, LONG)
    box(page, "Text").fill(SHORT)
    page.evaluate("for (const name of ['stop', 'start']) document.querySelector(`#speech-live .zs-${name}`).click()")
    expect(part(page, "status")).to_have_text("Done.")
    assert downloaded(page, "Download WAV") == from_api(client, SHORT, receipt(page)[0])


def test_stop_right_after_the_press_stops_the_run_however_far_it_has_come(page, pace, site):
    pace.real_time = 1
    box(page, "Text").fill(LONG)
    for delay in (0, 10, 30, 60, 120, 300):
        page.evaluate(
            """async (delay) => {
              document.querySelector("#speech-live .zs-start").click();
              if (delay) await new Promise((resolve) => setTimeout(resolve, delay));
              document.querySelector("#speech-live .zs-stop").click();
            }""",
            delay,
        )
        expect(part(page, "status")).to_have_text("Stopped.")
        assert site.service.running == 0


def test_a_refusal_stays_beside_the_form_and_so_does_the_last_result(page, pace):
    box(page, "Text").fill(SHORT)
    run(page, "Speak")
    before = receipt(page), downloaded(page, "Download WAV")
    box(page, "Text").fill(" ")
    run(page, "Speak", "Not started.")
    expect(part(page, "alert")).to_have_text("The text is empty.")
    assert (receipt(page), downloaded(page, "Download WAV")) == before
    assert (len(pace.ended), page.locator(".toast-body").count()) == (1, 0)
    for tab, verb in (("Compare", "Run comparison"), ("Ablate", "Run ablation")):
        click(page, tab, "tab")
        run(page, verb, "Not started.")
        expect(part(page, "alert")).to_have_text("The text is empty.")
    click(page, "Stream", "tab")
    box(page, "Text").fill(SHORT)
    expect(page.locator(".zs-alert:not([hidden])")).to_have_count(0)
    page.route("**/queue/join*", lambda route: route.fulfill(status=503, json={}), times=1)  # Gradio's own refusal
    click(page, "Speak")
    expect(part(page, "alert")).to_contain_text("busy")
    run(page, "Speak")
    expect(part(page, "alert")).to_have_count(0)


def test_a_dropped_connection_loses_nothing_and_the_page_carries_on(page, line, pace, client):
    pace.real_time = 5
    speak(page, LONG)
    expect(part(page, "download")).to_be_visible()
    page.evaluate("window.same = true")
    line.cut()
    expect(part(page, "status")).to_have_text("The connection was lost. Reconnecting…")
    so_far = downloaded(page, "Download WAV")
    with wave.open(io.BytesIO(so_far)) as file:
        assert file.getnframes() * 2 + 44 == len(so_far) > 44
    click(page, "Speak")
    expect(part(page, "alert")).to_contain_text("The server cannot be reached")
    line.up, pace.real_time = True, 200
    expect(part(page, "status")).to_have_text("Done.")
    assert (page.evaluate("window.same"), box(page, "Text").input_value()) == (True, LONG)
    sound = downloaded(page, "Download WAV")
    assert sound == from_api(client, LONG, receipt(page)[0])
    assert sound[44:].startswith(so_far[44:])


def test_a_run_that_nobody_reads_is_stopped_and_the_page_says_so(page, line, pace, monkeypatch):
    pace.real_time = 1
    speak(page, LONG)
    monkeypatch.setattr(runs, "GRACE_SECONDS", 0.2)
    line.cut()
    eventually(lambda: pace.ended)
    line.up = True
    expect(part(page, "status")).to_contain_text("lost for too long, so the run was stopped")
    assert len(downloaded(page, "Download WAV")) == 44 + receipt(page)[1] * 2 * 1920


@pytest.mark.slow
def test_when_gradio_reloads_the_page_the_text_and_the_output_come_back_silently(page, line, pace):
    box(page, "Text").fill(SHORT)
    run(page, "Speak")
    sound = downloaded(page, "Download WAV")
    line.cut()
    click(page, "Results", "tab")
    page.get_by_role("radio").locator("visible=true").nth(1).check()
    expect(page.get_by_text("Attempting reconnection")).to_be_visible()
    with page.expect_event("load"):
        line.up = True
    expect(part(page, "status")).to_have_text("Done.")
    expect(box(page, "Text")).to_have_value(SHORT)
    assert (downloaded(page, "Download WAV"), page.evaluate("window.scheduled")) == (sound, [])
    run(page, "Speak")
    assert len(pace.ended) == 2


@pytest.mark.slow
def test_a_tab_in_the_background_plays_on_and_one_that_slept_catches_up(page, pace, client):
    pace.real_time = 20
    speak(page, LONG)
    page.evaluate("window.requestAnimationFrame = window.setTimeout = window.setInterval = () => 0; 0")
    eventually(lambda: page.evaluate("window.scheduled.reduce((sum, { seconds }) => sum + seconds, 0)") > 24)
    assert benchmark.gaps(page) == 0

    page.reload()
    speak(page, LONG)
    tools, ended = page.context.new_cdp_session(page), len(pace.ended)
    tools.send("Debugger.enable")
    tools.send("Debugger.pause")
    pace.real_time = 500
    eventually(lambda: len(pace.ended) > ended)
    time.sleep(0.5)
    tools.send("Debugger.disable")
    expect(part(page, "status")).to_have_text("Done.")
    assert downloaded(page, "Download WAV") == from_api(client, LONG, receipt(page)[0])


@pytest.mark.slow
def test_of_two_visitors_one_stops_and_one_leaves_nothing_running(page, browser, site, pace, client):
    pace.real_time = 2
    with visiting(browser, site.url) as other:
        speak(page, LONG)
        speak(other, LONG[:900])
        run(page, "Stop", "Stopped.")
        expect(part(other, "status")).to_contain_text("Streaming")
        pace.real_time = 200
        expect(part(other, "status")).to_have_text("Done.")
        assert downloaded(other, "Download WAV") == from_api(client, LONG[:900], receipt(other)[0])
        assert downloaded(page, "Download WAV") == from_api(client, LONG, *receipt(page))

        pace.real_time = 1
        speak(other, LONG)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runs, "GRACE_SECONDS", 1000)
            other.goto("about:blank")
            eventually(lambda: not site.service.running)


def test_noise_plays_only_when_asked_to(page, site):
    site.speech.noise = True
    box(page, "Text").fill(SHORT)
    run(page, "Speak")
    assert page.evaluate("window.scheduled") == []
    click(page, "Play")
    assert page.evaluate("window.scheduled") != []


def test_a_reply_is_shown_as_text_and_copied(page, monkeypatch):
    monkeypatch.setattr(chat.seeded, "spell", lambda token: HOSTILE)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    click(page, "Text", "tab")
    fill(box(page, "Prompt"), "Hello")
    shown(page.get_by_label("fp8", exact=True)).check()
    shown(page.get_by_label("int8")).check()
    expect(shown(page.get_by_label("fp8", exact=True))).not_to_be_checked()
    run(page, "Generate", TOKEN_LIMIT)
    expect(page.locator("#text-receipt")).to_contain_text("✓ int8")
    expect(part(page, "reply")).to_contain_text(HOSTILE * 2)
    click(page, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == part(page, "reply").text_content()
