"""The page, driven in Chromium."""

import json
import shutil
import time
import wave
from itertools import pairwise
from types import SimpleNamespace

import pytest

from zerostream.core.errors import DownloadError
from zerostream.core.events import Delivery
from zerostream.serving import catalogue
from zerostream.serving.jobs import Stream
from zerostream.serving.service import Worker
from zerostream.weights.hub import Source
from zerostream.workloads.speech import DEFAULT_MODEL, Speech
from zerostream.workloads.speech.config import SEEDED
from zerostream.workloads.text import Text, chat

playwright = pytest.importorskip("playwright.sync_api")
ui = pytest.importorskip("zerostream.frontends.page")
expect = playwright.expect
pytestmark = [pytest.mark.browser, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")]

HOSTILE = '<img src=x onerror="window.hacked = 1">${window.hacked = 1}{{x}}'
WATCH_AUDIO = """
window.scheduled = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  const { currentTime: now, state } = this.context;
  window.scheduled.push({ when, now, state, seconds: this.buffer.duration });
  return start.call(this, when);
};"""


def launched(served, gpu):
    app = ui.launch(served, gpu, prevent_thread_lock=True, quiet=True)
    return app, app.local_url


@pytest.fixture(scope="module")
def site(tiny_checkpoints):
    """The real page and worker. Chunks are released on a timetable, so that a busy machine cannot cause a gap."""
    workloads = {"speech": Speech(str(tiny_checkpoints["0b6"])), "text": Text("seeded-tiny")}
    for workload in workloads.values():
        workload.load()
    worker, site = Worker(workloads), SimpleNamespace(pauses={}, closed=0)

    def gpu(job):
        try:
            events = ui.relay(worker, job)
            for event in list(events) if isinstance(job, Stream) else events:
                if isinstance(event, Delivery):
                    time.sleep(site.pauses.get(event.steps, 0))
                yield event
        finally:
            site.closed += 1

    app, site.url = launched(catalogue.Catalogue(workloads), gpu)
    yield site
    app.close()


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        expect.set_options(timeout=60_000)
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def page(browser, site):
    site.pauses, errors = {}, []
    page = browser.new_page(viewport={"width": 1280, "height": 1000})
    page.route(lambda url: not url.startswith(("http://127.0.0.1", "blob:", "data:")), lambda route: route.abort())
    page.on("pageerror", lambda error: errors.append(error))
    page.add_init_script(WATCH_AUDIO)
    page.goto(site.url)
    yield page
    assert (errors, page.evaluate("window.hacked")) == ([], None)
    page.close()


def shown(locator):
    return locator.locator("visible=true")


def click(page, name, role="button"):
    shown(page.get_by_role(role, name=name, exact=True)).click()


def choose_example(page, frames):
    shown(page.get_by_role("button", name="Sampling and length")).click()
    page.get_by_label("Frame limit").fill(str(frames))
    shown(page.get_by_label("Seed")).fill("1")
    click(page, "Greeting")
    expect(shown(page.get_by_role("textbox", name="Text"))).not_to_have_value("")
    expect(page.get_by_label("Frame limit")).to_have_value(str(frames))


def gaps(page):
    scheduled = page.evaluate("window.scheduled")
    assert all(chunk["when"] >= chunk["now"] for chunk in scheduled)
    return [b["when"] - a["when"] - a["seconds"] for a, b in pairwise(scheduled)]


def test_an_example_plays_without_gaps_as_it_arrives_and_ends_with_its_receipt_and_wav(page, site):
    site.pauses = {47: 0.3, 63: 0.3}
    choose_example(page, 63)
    shown(page.get_by_label("fusion")).check()
    click(page, "Speak")
    expect(page.locator("#speech-receipt")).to_contain_text("✓ fusion")
    scheduled = page.evaluate("window.scheduled")
    assert [round(chunk["seconds"] / 0.08) for chunk in scheduled] == [1, 2, 4, 8, 16, 16, 16]
    assert gaps(page) == pytest.approx([0] * 6, abs=1e-6)
    assert scheduled[-1]["state"] == "running"
    assert scheduled[-1]["now"] > scheduled[0]["when"]  # sound had begun before the last chunk came
    expect(page.locator("#speech-live .zs-made")).to_have_text("63 frames")
    with page.expect_download() as saving:
        page.get_by_text("Download WAV").click()
    with wave.open(str(saving.value.path())) as file:
        assert file.getparams()[:4] == (1, 2, 24_000, 63 * 1920)


def test_a_model_that_falls_behind_costs_one_pause_and_no_sound(page, site):
    site.pauses = {3: 1.0, 7: 0.5, 15: 0.5}
    choose_example(page, 15)
    click(page, "Speak")
    expect(page.locator("#speech-live .zs-status")).to_have_text("Done.")
    assert [gap > 1e-6 for gap in gaps(page)] == [True, False, False]


def test_stop_ends_the_job_and_keeps_what_was_made(page, site):
    site.pauses, closed = {15: 2, 31: 30}, site.closed
    choose_example(page, 31)
    click(page, "Speak")
    expect(page.locator("#speech-live .zs-made")).to_have_text("7 frames")
    click(page, "Stop")
    expect(page.locator("#speech-live .zs-status")).to_have_text("Stopped.")
    expect(page.get_by_text("Download WAV")).to_be_visible()
    page.wait_for_timeout(5000)
    assert site.closed == closed + 1


def test_bad_input_is_named_and_never_reaches_the_gpu(page, site):
    closed = site.closed
    click(page, "Speak")
    expect(page.get_by_text("The text is empty.")).to_be_visible()
    assert site.closed == closed


def test_a_reply_is_shown_as_text(page, monkeypatch):
    monkeypatch.setattr(chat.seeded, "spell", lambda token: HOSTILE)
    click(page, "Text", "tab")
    page.get_by_role("textbox", name="Prompt").fill("Hello")
    click(page, "Generate")
    expect(page.locator("#text-receipt")).to_contain_text("seeded weights")
    expect(page.locator("#text-live .zs-reply")).to_contain_text(HOSTILE * 2)


def test_a_comparison_runs_blind_and_its_report_opens_again_as_text(page, tmp_path):
    choose_example(page, 4)
    click(page, "Compare", "tab")
    shown(page.get_by_label("aoti")).nth(1).uncheck()
    shown(page.get_by_label("Blind")).check()
    click(page, "Run comparison")
    result = page.locator("#speech-compare")
    expect(result.locator("figcaption")).to_have_text(["Sample 1", "Sample 2"])
    page.wait_for_function("[...document.querySelectorAll('#speech-compare audio')].every((a) => a.duration === 0.32)")
    expect(result.locator("h2")).to_be_hidden()
    result.get_by_text("Reveal which is which").click()
    expect(result.locator("h2")).to_contain_text("95% interval")
    expect(result.locator("svg path")).to_have_count(2)
    expect(result).to_contain_text("Floor: BF16 against float32")

    with page.expect_download() as saving:
        click(page, "Download JSON")
    report = json.loads(saving.value.path().read_text())
    report["context"]["model"] = report["arms"][1]["switches"] = report["context"]["step_name"] = HOSTILE
    for content, expected in (({**report, "version": 2}, "from a newer zerostream"), (report, "From a file, not live")):
        (tmp_path / "saved.json").write_text(json.dumps(content))
        click(page, "Results", "tab")
        with page.expect_file_chooser() as choosing:
            click(page, "Open a saved report")
        choosing.value.set_files(tmp_path / "saved.json")
        expect(page.get_by_text(expected)).to_be_visible()
    expect(page.locator("#results")).to_contain_text(HOSTILE)


def test_an_ablation_gives_a_chart_verdicts_and_code(page):
    choose_example(page, 3)
    click(page, "Ablate", "tab")
    for name in ("aoti", "fusion", "predictor_graph"):
        shown(page.get_by_label(name)).uncheck()
    click(page, "Run ablation")
    result = page.locator("#speech-ablate")
    expect(result.locator("h2")).to_contain_text("Winning set:")
    expect(result.locator("svg circle")).to_have_count(4)
    expect(result).to_contain_text("It did not run: CUDA graphs need a GPU.")
    expect(result.locator("pre")).to_contain_text("import optim")


def test_a_model_that_cannot_be_downloaded_is_named_timed_and_not_played(page, monkeypatch):
    def refuse(source, patterns):
        if "Qwen" in source.name:
            raise DownloadError(f"{source.name} could not be downloaded: 403 Forbidden.")
        return fetch(source, patterns)

    fetch = Source.fetch
    monkeypatch.setattr(Source, "fetch", refuse)
    monkeypatch.setitem(SEEDED, "seeded", SEEDED["seeded-tiny"])
    served = catalogue.load_catalogue({"speech": DEFAULT_MODEL, "text": None})
    worker = Worker(served.workloads)
    app, url = launched(served, lambda job: ui.relay(worker, job))
    try:
        page.goto(url)
        expect(page.get_by_role("tab", name="Text", exact=True)).to_have_attribute("aria-selected", "true")
        click(page, "Speech", "tab")
        expect(shown(page.locator(".zs-notice"))).to_contain_text(
            f"Timing only. {DEFAULT_MODEL} could not be downloaded: 403"
        )
        choose_example(page, 3)
        click(page, "Speak")
        expect(page.locator("#speech-receipt")).to_contain_text("seeded weights")
        assert page.evaluate("window.scheduled") == []
        click(page, "Play")
        assert len(page.evaluate("window.scheduled")) == 2
    finally:
        page.goto("about:blank")
        app.close()
