"""The video tab in Chromium, and its endpoints."""

import base64
import io
import shutil
import time
from itertools import pairwise
from types import SimpleNamespace

import pytest

from zerostream.core.events import Delivery
from zerostream.serving.catalogue import Catalogue
from zerostream.serving.service import Worker

av = pytest.importorskip("av")
playwright = pytest.importorskip("playwright.sync_api")
ui = pytest.importorskip("zerostream.frontends.page")

WATCH = """screen => {
  window.seen = { events: [], times: [] };
  for (const name of ["loadstart", "seeking", "waiting", "ended", "error"])
    screen.addEventListener(name, () => seen.events.push(name));
  setInterval(() => seen.times.push([screen.currentTime, document.querySelector(".zs-status").textContent]), 50);
}"""


@pytest.fixture(scope="module")
def site(video):
    """The real page and worker, with the chunks released on a timetable."""
    worker, site = Worker({"video": video}), SimpleNamespace(pauses={}, jobs=0)

    def gpu(job):
        site.jobs += 1
        for event in list(ui.relay(worker, job)):
            if isinstance(event, Delivery):
                time.sleep(site.pauses.get(event.steps, 0))
            yield event

    app = ui.launch(Catalogue({"video": video}), gpu, prevent_thread_lock=True, quiet=True)
    site.url = app.local_url
    yield site
    app.close()


def frames_of(content):
    with av.open(io.BytesIO(content)) as file:
        return len(list(file.decode(video=0)))


@pytest.mark.browser
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_fed_at_a_third_of_real_time_with_a_long_gap_playback_never_restarts_and_reaches_the_end(site):
    site.pauses, errors = {2: 2.25, 3: 2.25, 4: 5, 5: 2.25}, []
    with playwright.sync_playwright() as driver:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        page.route(lambda url: not url.startswith(("http://127.0.0.1", "blob:", "data:")), lambda route: route.abort())
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(site.url)
        page.get_by_role("textbox", name="Prompt", exact=True).fill("a river")
        page.get_by_label("number input for Seconds").first.fill("3")
        page.locator(".zs-screen").evaluate(WATCH)
        page.get_by_role("button", name="Generate").click()
        page.wait_for_function("seen.events.includes('ended')", timeout=90_000)
        seen = page.evaluate("seen")
        with page.expect_download() as download:
            page.get_by_text("Download MP4").click()
        assert frames_of(download.value.path().read_bytes()) == 57

        page.get_by_role("button", name="Play", exact=True).click()
        page.wait_for_function("seen.events.filter(name => name === 'ended').length === 2")
    times = [when for when, _ in seen["times"]]
    assert [name for name in seen["events"] if name != "waiting"] == ["loadstart", "ended"]
    assert "waiting" in seen["events"]
    assert all(a <= b for a, b in pairwise(times))
    assert max(when for when, status in seen["times"] if status == "Streaming…") > 1
    assert (max(times), errors) == (pytest.approx(57 / 16, abs=0.1), [])


def test_the_endpoints_return_a_file_and_fragments_and_refuse_before_the_gpu(site, tmp_path):
    from gradio_client import Client

    site.pauses, client = {}, Client(site.url, verbose=False, download_files=tmp_path)
    path, receipt = client.predict("a river", blocks=2, timeline="0.6: rain", api_name="/video")
    assert frames_of((tmp_path / path).read_bytes()) == receipt["frames"] == 21

    job = client.submit("a river", blocks=3, api_name="/video_stream")
    job.result()
    chunks = [message for message in job.outputs() if message["type"] == "chunk"]
    assert [chunk["frames"] for chunk in chunks] == [9, 12, 12]
    assert frames_of(b"".join(base64.b64decode(chunk["mp4"]) for chunk in chunks)) == 33

    jobs = site.jobs
    for given, cause in (({"seconds": 121}, "limit here is 120 seconds"), ({"timeline": "later"}, "Line 1")):
        with pytest.raises(Exception, match=cause):
            client.predict("a river", **given, api_name="/video")
    assert site.jobs == jobs
