"""What a form holds outlasts a reload, and a receipt puts it back."""

import shutil

import pytest

from tests.frontends.page.driving import (
    FRAME_LIMIT,
    IN_A_BROWSER,
    REPEAT,
    box,
    click,
    downloaded,
    expect,
    fill,
    launched,
    part,
    receipt_of,
    run,
    shown,
    slide,
    unfold,
)
from tests.workloads.speech.recordings import AUSTEN
from zerostream.frontends.page import files
from zerostream.serving.catalogue import load_catalogue

pytestmark = IN_A_BROWSER

FOLDED = ("Cast, pronunciations and pace", "Sampling and length")


@pytest.fixture(scope="module")
def site():
    with launched(load_catalogue(dict.fromkeys(("speech", "video"), "seeded-tiny"))) as running:
        yield running


def field(page, label):
    return shown(page.get_by_label(label)).first


def choose(page, label, option):
    field(page, label).click()
    page.get_by_role("option", name=option).click()


@pytest.mark.slow
def test_every_input_outlasts_a_reload_and_a_receipt_puts_back_its_own(page):
    typed = {"Cast": "ANNA=serena", "Frame limit": "3", "number input for Pace": "1.5"}
    fill(box(page, "Text"), "Hello.\n\nANNA: Hi.")
    choose(page, "Speaker", "Ryan")
    unfold(page, *FOLDED)
    for label, value in typed.items():
        field(page, label).fill(value)
    field(page, "int8").check()
    run(page, "Speak", FRAME_LIMIT)
    sound, seed = downloaded(page, "Download WAV"), receipt_of(page)["seed"]
    click(page, "Video", "tab")
    fill(box(page, "Prompt"), "a river")
    slide(page, "Seconds", 3)

    page.reload()
    expect(part(page, "status")).to_have_text(FRAME_LIMIT)
    expect(field(page, "Speaker")).to_have_value("Ryan")
    expect(field(page, "int8")).to_be_checked()
    unfold(page, *FOLDED)
    for label, value in typed.items():
        expect(field(page, label)).to_have_value(value)

    page.get_by_role("radio", name="Design").check()
    field(page, "Description of the voice").fill("Low.")
    field(page, "Frame limit").fill("9")
    page.reload()
    expect(field(page, "Description of the voice")).to_have_value("Low.")
    expect(page.get_by_role("radio", name="Design")).to_be_checked()
    click(page, REPEAT)
    expect(field(page, "Speaker")).to_have_value("Ryan")
    run(page, "Speak", FRAME_LIMIT)
    assert (receipt_of(page)["seed"], downloaded(page, "Download WAV")) == (seed, sound)

    click(page, "Video", "tab")
    expect(box(page, "Prompt")).to_have_value("a river")
    expect(field(page, "number input for Seconds")).to_have_value("3")


@pytest.mark.slow
def test_a_recording_comes_back_with_its_transcript_or_is_said_to_be_gone(page, tmp_path, monkeypatch):
    def record(path):
        recording.locator("input[type=file]").set_input_files(path)
        expect(recording.get_by_label("Play", exact=True)).to_be_visible()

    recording, transcript = page.locator("#speech-reference"), page.get_by_label("Transcript")
    fill(box(page, "Text"), "Hello.")
    unfold(page, "Sampling and length")
    field(page, "Frame limit").fill("2")
    page.get_by_role("radio", name="Clone", exact=True).check()
    record(AUSTEN)
    transcript.fill("Its words.")
    run(page, "Speak", FRAME_LIMIT)
    sound = downloaded(page, "Download WAV")
    recording.get_by_label("Clear").click()
    record(shutil.copy(AUSTEN, tmp_path / f"other{AUSTEN.suffix}"))
    expect(transcript).to_have_value("")
    click(page, REPEAT)
    expect(transcript).to_have_value("Its words.")
    page.reload()
    expect(recording.get_by_label("Play", exact=True)).to_be_visible()
    run(page, "Speak", FRAME_LIMIT)
    assert (transcript.input_value(), downloaded(page, "Download WAV")) == ("Its words.", sound)

    monkeypatch.setattr(files, "KEEP_SECONDS", 0)
    files.sweep(files.own_cache(), ())
    monkeypatch.undo()
    page.reload()
    expect(part(page, "alert")).to_contain_text(f"no longer has “{AUSTEN.name}”")
    expect(transcript).to_have_value("")
