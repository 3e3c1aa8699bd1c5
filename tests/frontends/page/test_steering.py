"""A live video, steered from the page and over the API, through a GPU function as on ZeroGPU."""

import base64
import json
from pathlib import Path

import pytest

from tests.frontends.page.driving import (
    IN_A_BROWSER,
    box,
    click,
    downloaded,
    expect,
    launched,
    part,
    run,
    slide,
    ui,
)
from tests.helpers import eventually
from zerostream.workloads.video import Video, mp4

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
        slide(page, "Seconds", 9)
        page.get_by_label("Steer live").check()
        click(page, "Generate")
        click(page, "Steer")
        expect(part(page, "alert")).to_contain_text("empty")
        box(page, "Next prompt").fill("a harbour")
        run(page, "Cut")
        receipt = json.loads(page.locator("#video-receipt pre").text_content())
        assert receipt["timeline"].endswith("cut: a harbour")
        assert downloaded(page, "Download MP4") == again(client, receipt)


def test_the_api_steers_by_the_id_in_the_first_message(client):
    job = client.submit("a river", blocks=6, live=True, api_name="/video_stream")
    eventually(job.outputs)
    key = job.outputs()[0]["run"]
    client.predict(key, "rain", api_name="/video_steer")
    with pytest.raises(Exception, match="no such live run"):
        client.predict(key[:-1], "snow", api_name="/video_steer")
    job.result()
    *messages, last = job.outputs()
    assert last["receipt"]["timeline"].endswith(": rain")
    fragments = b"".join(base64.b64decode(message["mp4"]) for message in messages if message["type"] == "chunk")
    assert mp4.whole(fragments) == again(client, last["receipt"])
