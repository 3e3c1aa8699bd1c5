"""The first screen, the keyboard, and the speech form's own steps, in Chromium."""

import shutil
from pathlib import Path

import pytest

from tests.frontends.page.driving import (
    DESKTOP,
    IN_A_BROWSER,
    PHONE,
    box,
    click,
    downloaded,
    expect,
    fill,
    launched,
    part,
    run,
    shown,
    upload,
    visiting,
)
from tests.workloads.speech.recordings import AUSTEN
from zerostream.core.errors import DownloadError
from zerostream.serving.catalogue import load_catalogue
from zerostream.weights.hub import Source
from zerostream.workloads.speech import DEFAULT_MODEL
from zerostream.workloads.speech.config import SEEDED

pytestmark = IN_A_BROWSER

CLIPPED = """() => [...document.querySelectorAll(".zs-switches label, .zs-controls > *, .zs-card td, .zs-card svg")]
  .filter((part) => part.checkVisibility())
  .filter((part) => part.scrollWidth > part.clientWidth + 1 && part.clientWidth
    || part.getBoundingClientRect().right > part.closest(".block, .zs-card").getBoundingClientRect().right + 1)
  .map((part) => part.textContent)"""
CONTROLS = """() => [...document.querySelectorAll(".zs-workspace :is(button, input, textarea, a[href], summary)")]
  .filter((part) => part.checkVisibility({ visibilityProperty: true }) && !part.disabled)
  .filter((part) => !part.closest("[aria-hidden=true], [role=tablist]") && (part.type !== "radio" || part.checked))"""


@pytest.fixture(scope="module")
def site():
    with launched(load_catalogue(dict.fromkeys(("speech", "video", "text"), "seeded-tiny"))) as running:
        yield running


@pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_the_input_the_button_and_the_output_are_on_the_first_screen_and_nothing_is_clipped(browser, site, screen):
    with visiting(browser, site.url, viewport=screen) as page:
        for tab, name, output in (
            ("Speech", "Text", "wave"),
            ("Video", "Prompt", "screen"),
            ("Text", "Prompt", "thread"),
        ):
            click(page, tab, "tab")
            for needed in (box(page, name), part(page, "start"), part(page, output)):
                expect(needed).to_be_in_viewport(ratio=0.99)
            assert page.evaluate(CLIPPED) == []
        click(page, "Results", "tab")
        expect(part(page, "decision")).to_be_visible()
        assert page.evaluate(CLIPPED) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]


@pytest.mark.slow
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_keyboard_runs_a_stream_and_reaches_every_control(browser, site, theme):
    with visiting(browser, site.url, color_scheme=theme) as page:
        shown(page.get_by_role("button", name="Sampling and length")).press("Enter")
        fill(page.get_by_label("Frame limit"), "20")
        box(page, "Text").fill("Hello.")
        page.keyboard.press("Control+Enter")
        expect(part(page, "status")).to_have_text("Done.")
        page.evaluate(f"window.left = new Set(({CONTROLS})())")
        assert page.evaluate("left.size") > 30
        for _ in range(80):
            ringed = page.evaluate("""() => {
              const focused = document.activeElement;
              if (!left.delete(focused) || focused.matches("textarea")) return true;
              return getComputedStyle(focused).outlineStyle !== "none";
            }""")
            assert ringed, page.evaluate("document.activeElement.outerHTML")
            page.keyboard.press("Tab")
        assert page.evaluate("[...left].map((part) => part.outerHTML)") == []
        part(page, "seek").press("ArrowRight")
        part(page, "play").press("Space")
        assert sum(sound["seconds"] for sound in page.evaluate("scheduled")) == pytest.approx(0.9 * 1.6, abs=0.01)


def test_a_transcript_goes_with_its_recording_and_a_refusal_stays_in_the_form(page, tmp_path):
    def record(path):
        page.locator("#speech-reference input[type=file]").set_input_files(path)
        expect(page.locator("#speech-reference").get_by_label("Play", exact=True)).to_be_visible()

    page.get_by_role("radio", name="Clone", exact=True).check()
    transcript = page.get_by_label("Transcript")
    transcript.fill("Typed ahead.")
    click(page, "Fill in with Whisper")
    expect(part(page, "alert")).to_contain_text("There is no recording")
    record(AUSTEN)
    click(page, "Save this voice")
    expect(page.get_by_role("button", name="Download the voice")).to_be_visible()
    expect(transcript).to_have_value("Typed ahead.")
    page.locator("#speech-reference").get_by_label("Clear").click()
    record(shutil.copy(AUSTEN, tmp_path / f"other{AUSTEN.suffix}"))
    expect(transcript).to_have_value("")
    expect(page.get_by_role("button", name="Download the voice")).to_be_hidden()

    box(page, "Text").fill("Kept.")
    (tmp_path / "empty.txt").write_text(" ")
    upload(page, "Open a text file", tmp_path / "empty.txt")
    expect(part(page, "alert")).to_contain_text("empty")
    expect(box(page, "Text")).to_have_value("Kept.")


@pytest.mark.slow
def test_a_document_is_read_as_the_api_reads_it(page, client, tmp_path):
    from gradio_client import handle_file

    (book := tmp_path / "book.MD").write_text("# One\n\nANNA: Hello, *Mott*.\n")
    box(page, "Text").fill("Not this.")
    for name in ("Document, pace and cast", "Sampling and length"):
        shown(page.get_by_role("button", name=name)).click()
    page.locator("#speech-document input[type=file]").set_input_files(book)
    expect(page.locator("#speech-text textarea")).to_be_disabled()
    for name, value in (("Cast", "ANNA=serena"), ("Frame limit", "3"), ("Seed", "4"), ("number input for Pace", "1.5")):
        fill(shown(page.get_by_label(name)).first, value)
    run(page, "Speak")
    given = {"cast": "ANNA=serena", "max_frames": 3, "seed": 4, "speed": 1.5}
    path, _ = client.predict(file=handle_file(book), **given, api_name="/speech")
    assert downloaded(page, "Download WAV") == Path(path).read_bytes()
    expect(part(page, "words")).to_contain_text("One")


def test_with_a_key_the_page_streams_once_signed_in(browser, site):
    from zerostream.frontends.http import Settings

    with (
        launched({"text": site.text}, settings=Settings(api_key="secret")) as keyed,
        visiting(browser, keyed.url) as page,
    ):
        assert page.request.post(f"{keyed.url}zerostream/runs").status == 401
        page.get_by_label("API key").fill("secret")
        click(page, "Sign in")
        box(page, "Prompt").fill("Hello")
        run(page, "Generate")
        expect(part(page, "reply")).not_to_be_empty()


@pytest.mark.slow
def test_a_model_that_cannot_be_downloaded_is_named_timed_and_not_played(browser, monkeypatch):
    def refuse(source, patterns):
        if "Qwen" in source.name:
            raise DownloadError(f"{source.name} could not be downloaded: 403 Forbidden.")
        return fetch(source, patterns)

    fetch = Source.fetch
    monkeypatch.setattr(Source, "fetch", refuse)
    monkeypatch.setitem(SEEDED, "seeded", SEEDED["seeded-tiny"])
    with launched(load_catalogue({"speech": DEFAULT_MODEL, "text": None})) as site, visiting(browser, site.url) as page:
        expect(page.get_by_role("tab", name="Text", exact=True)).to_have_attribute("aria-selected", "true")
        click(page, "Speech", "tab")
        expect(part(page, "notice")).to_contain_text(f"Timing only. {DEFAULT_MODEL} could not be downloaded: 403")
        fill(box(page, "Text"), "Hi.")
        shown(page.get_by_role("button", name="Sampling and length")).click()
        fill(page.get_by_label("Frame limit"), "3")
        run(page, "Speak")
        expect(page.locator("#speech-receipt")).to_contain_text("seeded weights")
        assert page.evaluate("window.scheduled") == []
