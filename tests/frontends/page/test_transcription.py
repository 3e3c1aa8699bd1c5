"""The transcription tab and its endpoints, on whisper-tiny's trained weights."""

import numpy as np
import pytest

from tests.frontends.page.driving import IN_A_BROWSER, click, expect, launched, part, run, shown
from tests.workloads.speech.recordings import AUSTEN, save
from zerostream.media.recordings import read_recording
from zerostream.workloads.transcription import Transcription

pytestmark = IN_A_BROWSER
WATCH_PLAYER = """
addEventListener("playing", ({ target }) => (window.playedFrom ??= target.currentTime), true);
addEventListener("waiting", (event) => event.stopPropagation(), true); // a seek is no stall of a stream's
"""


@pytest.fixture(scope="module")
def site():
    with launched({"transcription": Transcription("openai/whisper-tiny")}) as site:
        yield site


def test_the_example_streams_out_with_times_and_saves_as_subtitles(page):
    click(page, "Transcribe")
    expect(page.get_by_text("There is no recording")).to_be_visible()
    click(page, "A line of Jane Austen")
    expect(page.get_by_label("True words")).not_to_be_empty()
    run(page, "Transcribe")
    expect(part(page, "transcript")).to_contain_text("0:00.2And Mr. John Dashwood")
    expect(page.locator("#transcription-receipt")).to_contain_text("Word error rate: ")
    with page.expect_download() as saving:
        click(page, "Save as subtitles")
    assert saving.value.path().read_text().startswith("1\n00:00:00,2")
    shown(page.get_by_role("button", name="Clear")).click()
    expect(page.get_by_label("True words")).to_be_empty()
    expect(part(page, "transcript")).to_be_empty()


@pytest.mark.parametrize(("name", "codec"), [("a.webm", "libopus"), ("a.avi", "ac3")])
def test_any_format_is_taken_and_plays_from_the_segment_that_is_clicked(page, tmp_path, name, codec):
    file = save(tmp_path / name, np.pad(read_recording(AUSTEN, 24_000, 30), (9 * 24_000, 0)), codec, 48_000)
    expect(page.get_by_text("Up to 12 hours and 300 MB")).to_be_visible()
    page.locator("#transcription-file input[type=file]").set_input_files(file)
    expect(page.locator("#transcription-file .download")).to_contain_text("KB")
    run(page, "Transcribe")
    page.evaluate(WATCH_PLAYER)
    part(page, "transcript").get_by_text("rather").first.click()
    assert 9 < page.wait_for_function("window.playedFrom").json_value() < 10.5


def test_the_endpoints_take_an_upload_and_never_a_path(client):
    from gradio_client import handle_file

    text, receipt = client.predict(handle_file(AUSTEN), api_name="/transcription")
    assert "rather selfish" in text == receipt["text"]
    with pytest.raises(Exception, match="must be uploaded"):
        client.predict(str(AUSTEN), api_name="/transcription")
