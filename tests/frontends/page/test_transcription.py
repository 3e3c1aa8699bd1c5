"""The transcription tab and its endpoints, on whisper-tiny's trained weights."""

import pytest

from tests.frontends.page.driving import IN_A_BROWSER, click, expect, launched, part, run, shown
from tests.workloads.speech.recordings import AUSTEN
from zerostream.workloads.transcription import Transcription

pytestmark = IN_A_BROWSER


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


def test_the_endpoints_take_an_upload_and_never_a_path(client):
    from gradio_client import handle_file

    text, receipt = client.predict(handle_file(AUSTEN), api_name="/transcription")
    assert "rather selfish" in text == receipt["text"]
    with pytest.raises(Exception, match="must be uploaded"):
        client.predict(str(AUSTEN), api_name="/transcription")
