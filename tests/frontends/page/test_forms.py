"""The first screen, the keyboard, and the speech form's own steps, in Chromium."""

import re
import shutil
from pathlib import Path

import pytest

from tests.frontends.page.driving import (
    DESKTOP,
    FRAME_LIMIT,
    HOSTILE,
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
    unfold,
    visiting,
)
from tests.media.test_documents import epub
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
        expect(part(page, "status")).to_have_text(FRAME_LIMIT)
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


def test_one_box_takes_any_document_previews_its_cast_and_gives_way_to_an_example(page, tmp_path):
    def attach(name, content):
        (tmp_path / name).write_bytes(content)
        page.locator("#speech-document input[type=file]").set_input_files(tmp_path / name)

    def remove():
        page.locator("#speech-document").get_by_label("Clear").click()
        expect(part(page, "alert")).to_have_count(0)

    with open(tmp_path / "huge.txt", "wb") as huge:  # Gradio itself refuses it, in a toast
        huge.truncate(301 * 2**20)
    page.locator("#speech-document input[type=file]").set_input_files(huge.name)
    expect(part(page, "alert")).to_contain_text("huge.txt")
    box(page, "Text").fill("Kept.")
    expect(part(page, "alert")).to_have_count(0)
    attach("large.txt", bytes(26 * 2**20))
    expect(part(page, "alert")).to_contain_text("the limit is 20 MB")
    remove()
    attach("a.pdf", b"%PDF")
    expect(part(page, "alert")).to_contain_text("A .pdf file cannot be narrated")
    remove()
    attach("a.epub", epub(tmp_path / "source.epub").read_bytes())
    expect(page.locator("#speech-text textarea")).to_be_disabled()
    click(page, "Preview who says what")
    expect(part(page, "script").locator("h4").first).to_have_text("Night")
    remove()
    expect(part(page, "script")).to_have_count(0)
    expect(box(page, "Text")).to_have_value("Kept.")

    attach("play.md", f"# Pier\n\n**ANNA.** We *sail*.\n\n`{HOSTILE}`".encode())
    expect(page.locator("#speech-text textarea")).to_be_disabled()
    unfold(page, "Cast, pronunciations and pace")
    shown(page.get_by_label("Cast")).fill("ANNA=serena")
    click(page, "Preview who says what")
    expect(part(page, "script").locator("p")).to_have_text(
        ["Narrator: Pier", "ANNA (serena): We sail.", f"Narrator: {HOSTILE}"]
    )
    click(page, "Greeting")
    expect(page.locator("#speech-document")).not_to_contain_text("play")
    expect(box(page, "Text")).to_be_enabled()
    expect(box(page, "Text")).to_have_value(re.compile("^Hello!"))


@pytest.mark.parametrize("theme", ["light", pytest.param("dark", marks=pytest.mark.slow)])
def test_the_selected_tabs_can_be_read(browser, site, theme):
    def luminance(colour):
        parts = [int(each) / 255 for each in re.findall(r"\d+", colour)[:3]]
        linear = (each / 12.92 if each <= 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in parts)
        return sum(weight * each for weight, each in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    with visiting(browser, site.url, color_scheme=theme) as page:
        for name in ("Speech", "Stream"):
            ink = page.get_by_role("tab", name=name, selected=True).evaluate("tab => getComputedStyle(tab).color")
            paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
            assert paper.startswith("rgb("), "it must be opaque"
            darker, lighter = sorted(map(luminance, (ink, paper)))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5


@pytest.mark.slow
def test_a_document_is_read_as_the_api_reads_it(page, client, tmp_path):
    from gradio_client import handle_file

    (book := tmp_path / "book.MD").write_text("# One\n\nANNA: Hello, *Mott*.\n")
    box(page, "Text").fill("Not this.")
    unfold(page, "Cast, pronunciations and pace", "Sampling and length")
    page.locator("#speech-document input[type=file]").set_input_files(book)
    expect(page.locator("#speech-text textarea")).to_be_disabled()
    for name, value in (("Cast", "ANNA=serena"), ("Frame limit", "3"), ("Seed", "4"), ("number input for Pace", "1.5")):
        fill(shown(page.get_by_label(name)).first, value)
    run(page, "Speak", FRAME_LIMIT)
    given = {"cast": "ANNA=serena", "max_frames": 3, "seed": 4, "speed": 1.5}
    path, _ = client.predict(file=handle_file(book), **given, api_name="/speech")
    assert downloaded(page, "Download WAV") == Path(path).read_bytes()
    expect(part(page, "words")).to_contain_text("One")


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
        run(page, "Speak", FRAME_LIMIT)
        expect(page.locator("#speech-receipt")).to_contain_text("seeded weights")
        assert page.evaluate("window.scheduled") == []
