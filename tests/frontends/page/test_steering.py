"""A live video, steered from the page and over the API, through a GPU function as on ZeroGPU."""

import base64
import re
from pathlib import Path

import pytest

from tests.frontends.page.driving import (
    IN_A_BROWSER,
    REPEAT,
    box,
    click,
    downloaded,
    expect,
    launched,
    part,
    receipt_of,
    run,
    shown,
    slide,
    ui,
)
from tests.helpers import eventually
from zerostream.workloads.video import Video, mp4
from zerostream.workloads.video.request import blocks_for
from zerostream.workloads.video.timeline import Timeline

pytest.importorskip("av")


@pytest.fixture(scope="module")
def site():
    with launched({"video": Video("seeded-tiny")}, lambda job: ui.relay(running.service, job)) as running:
        yield running


def again(client, receipt):
    given = {"blocks": receipt["steps"], "timeline": receipt["timeline"], "seed": receipt["seed"]}
    return Path(client.predict("a river", **given, api_name="/video")[0]).read_bytes()


class TestInABrowser:
    pytestmark = IN_A_BROWSER

    @pytest.mark.slow
    def test_the_receipts_timeline_makes_the_steered_video_again(self, page, client):
        box(page, "Prompt").fill("a river")
        slide(page, "Seconds", 15)
        page.get_by_label("Steer live").check()
        click(page, "Generate")
        click(page, "Steer")
        expect(part(page, "alert")).to_contain_text("empty")
        box(page, "Next prompt").fill("a harbour")
        click(page, "Cut")
        expect(part(page, "steered")).to_have_text(re.compile(r"Cut at 0:0\d\.\d to “a harbour”"))
        expect(part(page, "alert")).to_have_count(0)
        box(page, "Next prompt").fill("rain")
        run(page, "Steer")
        receipt, steered = receipt_of(page), downloaded(page, "Download MP4")
        assert [line.partition(":")[2] for line in receipt["timeline"].splitlines()] == [" a harbour", " rain"]
        assert part(page, "receipt").locator("pre").first.text_content() == receipt["timeline"]
        assert steered == again(client, receipt)

        click(page, REPEAT)
        expect(shown(page.get_by_label("Timeline"))).to_have_value(receipt["timeline"])
        run(page, "Generate")
        assert downloaded(page, "Download MP4") == steered

    @pytest.mark.slow
    def test_a_steer_that_no_block_is_left_for_says_so_and_is_kept(self, page, monkeypatch):
        def with_the_last_begun(timeline, cue):
            timeline.begin(blocks_for(6) - 1)
            steer(timeline, cue)

        steer = Timeline.steer
        monkeypatch.setattr(Timeline, "steer", with_the_last_begun)
        box(page, "Prompt").fill("a river")
        slide(page, "Seconds", 6)
        page.get_by_label("Steer live").check()
        click(page, "Generate")
        box(page, "Next prompt").fill("snow")
        run(page, "Steer")
        for said in (part(page, "alert"), part(page, "receipt")):
            expect(said).to_contain_text("“snow” came too late")
        expect(box(page, "Next prompt")).to_have_value("snow")


def test_the_api_steers_by_the_id_in_the_first_message(client):
    job = client.submit("a river", blocks=6, live=True, api_name="/video_stream")
    eventually(job.outputs)
    key = job.outputs()[0]["run"]
    client.predict(key, "rain", api_name="/video_steer")
    with pytest.raises(Exception, match="no such live run"):
        client.predict(key[:-1], "snow", api_name="/video_steer")
    job.result()
    *messages, last = job.outputs()
    assert [each["steered"] for each in messages if "steered" in each] == [{"prompt": "rain", "cut": False}]
    assert last["receipt"]["timeline"].endswith(": rain")
    fragments = b"".join(base64.b64decode(message["mp4"]) for message in messages if message["type"] == "chunk")
    assert mp4.whole(fragments) == again(client, last["receipt"])
