"""The video tab in Chromium, and its endpoints."""

import base64
import io
import re
from itertools import pairwise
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
)
from zerostream.workloads.video import Video

av = pytest.importorskip("av")
doubles = pytest.importorskip("benchmarks.doubles")

WATCH = """screen => {
  window.seen = { events: [], times: [] };
  for (const name of ["loadstart", "seeking", "waiting", "ended", "error"])
    screen.addEventListener(name, () => seen.events.push(name));
  setInterval(() => seen.times.push([screen.currentTime, document.querySelector(".zs-status").textContent]), 50);
}"""


@pytest.fixture(scope="module")
def site():
    with launched({"video": doubles.VideoDouble(100, 48, 80)}) as running:
        yield running


def frames_of(content):
    with av.open(io.BytesIO(content)) as file:
        return len(list(file.decode(video=0)))


def ask_for(page, seconds):
    box(page, "Prompt").fill("a river")
    slide(page, "Seconds", seconds)


class TestInABrowser:
    pytestmark = IN_A_BROWSER

    @pytest.mark.slow
    def test_fed_at_a_third_of_real_time_playback_never_restarts_and_reaches_the_end(self, page, site):
        site.video.pace.real_time = 1 / 3
        ask_for(page, 3)
        part(page, "screen").evaluate(WATCH)
        click(page, "Generate")
        click(page, "Play")
        page.wait_for_function("seen.events.includes('ended')")
        seen = page.evaluate("seen")
        click(page, "Play")
        page.wait_for_function("seen.events.filter(name => name === 'ended').length === 2")
        times = [when for when, _ in seen["times"]]
        assert [name for name in seen["events"] if name != "waiting"] == ["loadstart", "ended"]
        assert "waiting" in seen["events"]
        assert all(a <= b for a, b in pairwise(times))
        assert max(when for when, status in seen["times"] if status == "Streaming…") > 1
        assert max(times) == pytest.approx(57 / 16, abs=0.1)

    def test_the_wait_for_the_first_frame_does_not_pause_it_when_told_late(self, page, site):
        site.video.pace.real_time = 1 / 3
        ask_for(page, 3)
        page.evaluate("""() => document.addEventListener("playing", ({ target: screen }) => {
          for (const until = performance.now() + 100; performance.now() < until; );
          screen.dispatchEvent(new Event("waiting"));
          window.told = { moved: screen.currentTime > 0, paused: screen.paused };
        }, { capture: true, once: true })""")
        click(page, "Generate")
        page.wait_for_function("video => video.readyState >= 3", arg=part(page, "screen").element_handle())
        click(page, "Play")
        assert page.wait_for_function("window.told").json_value() == {"moved": True, "paused": False}
        run(page, "Stop", "Stopped.")

    def test_noise_waits_seeks_anywhere_and_downloads_as_the_api_gives_it(self, page, site, line, client):
        site.video.pace.real_time = 100
        ask_for(page, 120)
        run(page, "Generate")
        screen, bar = part(page, "screen"), part(page, "seek")
        assert screen.evaluate("video => [video.paused, video.currentTime]") == [True, 0]
        for share in (0.9, 0.3, 0.02):
            bar.click(position={"x": bar.bounding_box()["width"] * share, "y": 10})
            page.wait_for_function("video => !video.seeking && video.readyState >= 3", arg=screen.element_handle())
            assert screen.evaluate("video => video.currentTime") == pytest.approx(120 * share, abs=2)

        seed = int(re.search(r"seed (\d+)", page.locator("#video-receipt").inner_text())[1])
        content = downloaded(page, "Download MP4")
        assert content == Path(client.predict("a river", seconds=120, seed=seed, api_name="/video")[0]).read_bytes()
        line.cut()
        assert frames_of(downloaded(page, "Download MP4")) == frames_of(content) == 1929

    def test_a_stopped_video_has_an_index_and_its_true_length(self, page, site):
        site.video.pace.real_time = 4
        ask_for(page, 120)
        click(page, "Generate")
        expect(part(page, "clock")).to_have_text(re.compile(r"/ 0:0[4-9]|/ 0:[1-5]"))
        run(page, "Stop", "Stopped.")
        content, blocks = downloaded(page, "Download MP4"), int(part(page, "made").inner_text().split()[0])
        assert content.index(b"moov") < content.index(b"mdat")
        assert b"moof" not in content[: content.index(b"mdat")]
        with av.open(io.BytesIO(content)) as file:
            stream = file.streams.video[0]
            assert stream.frames == frames_of(content) == 12 * blocks - 3
            assert file.duration / av.time_base == pytest.approx(stream.frames / 16, abs=0.01)
            file.seek(int(3.2 * av.time_base))
            assert next(file.decode(stream)).time == 3

    @pytest.mark.slow
    def test_a_portrait_video_is_tall_and_goes_full_screen(self, page, site, monkeypatch):
        monkeypatch.setattr(site.video, "clip", doubles.VideoDouble(100, 80, 48).clip)
        ask_for(page, 1)
        run(page, "Generate")
        expect(part(page, "enlarge")).to_be_enabled()
        size = part(page, "screen").bounding_box()
        assert (size["height"] > 500, size["width"] / size["height"]) == (True, pytest.approx(48 / 80, abs=0.01))
        click(page, "Full screen")
        page.wait_for_function("document.fullscreenElement?.matches('.zs-screen')")


def test_the_endpoints_return_a_file_and_fragments_and_refuse_before_the_gpu(tmp_path):
    from gradio_client import Client

    with launched({"video": Video("seeded-tiny")}) as site:
        client = Client(site.url, verbose=False, download_files=tmp_path)
        for given, cause in (({"seconds": 121}, "limit here is 120 seconds"), ({"timeline": "later"}, "Line 1")):
            with pytest.raises(Exception, match=cause):
                client.predict("a river", **given, api_name="/video")
        assert not site.service.runners

        path, receipt = client.predict("a river", blocks=2, timeline="0.6: rain", api_name="/video")
        assert frames_of((tmp_path / path).read_bytes()) == receipt["frames"] == 21
        job = client.submit("a river", blocks=3, api_name="/video_stream")
        job.result()
    chunks = [message for message in job.outputs() if message["type"] == "chunk"]
    assert [chunk["frames"] for chunk in chunks] == [9, 12, 12]
    assert frames_of(b"".join(base64.b64decode(chunk["mp4"]) for chunk in chunks)) == 33
