"""The page in Chromium, fed by engine doubles at the H100's pace. It needs no GPU, and takes about five minutes.

python -m benchmarks.page      # writes results/page.json, for `python -m benchmarks.publish`
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import time
from datetime import date
from itertools import pairwise
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Locator, Page, sync_playwright

from benchmarks.doubles import SpeechDouble, VideoDouble
from benchmarks.load import free_port
from benchmarks.work import SCENE, SENTENCE
from zerostream.frontends.page import launch
from zerostream.serving.catalogue import Catalogue
from zerostream.serving.service import Service

RESULTS = Path(__file__).parent / "results" / "page.json"
REAL_TIME = {"speech": 48.8, "video": 51.9 / 16}
"""The H100's, from race.json and video.json."""
SIZES = {"speech": 20_000, "video": 120}
"""Characters and seconds: the most that the page takes."""
LIMITS = {"longest_task_cpu_ms": 200, "stop_engine_ms": 500, "stop_page_ms": 500, "gaps": 0, "work_ratio": 13}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
LONG_TASKS = """() => {
  window.longest = 50; // shorter ones are not reported
  const note = (list) => (window.longest = Math.max(window.longest, ...list.getEntries().map((task) => task.duration)));
  new PerformanceObserver(note).observe({ type: "longtask" });
}"""
WATCH = """
window.scheduled = [];
window.stalls = [];
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (when) {
  const { currentTime: now, state } = this.context;
  window.scheduled.push({ when, now, state, seconds: this.buffer.duration });
  return start.call(this, when);
};
let moving = false;
function stalled({ target: { currentTime: at, buffered, ended } }) {
  if (moving && !ended) window.stalls.push({ at, buffered: buffered.end(buffered.length - 1) - at });
  moving = false;
}
document.addEventListener("playing", () => (moving = true), true);
for (const type of ["waiting", "pause"]) document.addEventListener(type, stalled, true);"""


def gaps(page: Page) -> int:
    """Sound that was scheduled late or apart from what came before it, and a moving picture that stopped."""
    sounds = page.evaluate("window.scheduled")
    apart = sum(abs(b["when"] - a["when"] - a["seconds"]) > 1e-6 for a, b in pairwise(sounds))
    return apart + sum(sound["when"] < sound["now"] for sound in sounds) + page.evaluate("window.stalls.length")


def settle(element: Locator) -> None:
    """Wait for it, and two frames more.

    One frame after a tab or an accordion first opens, Gradio gives its fields their first values again. Nobody acts
    that soon, but Playwright does.
    """
    element.evaluate("() => new Promise((drawn) => requestAnimationFrame(() => requestAnimationFrame(drawn)))")


def fill(field: Locator, value: str) -> None:
    """Type into a field that may have only just appeared."""
    settle(field)
    field.fill(value)


def visit(browser: Browser, url: str, name: str, size: int) -> Page:
    page = browser.new_page(viewport={"width": 1280, "height": 720})
    page.set_default_timeout(300_000)
    page.route(lambda to: not to.startswith((url, "blob:", "data:")), lambda route: route.abort())
    page.add_init_script(WATCH)
    page.goto(url)
    page.get_by_role("tab", name=name.title(), exact=True).click()
    if name == "speech":
        fill(page.get_by_role("textbox", name="Text", exact=True), (f"{SENTENCE} " * size)[:size])
    else:
        fill(page.get_by_role("textbox", name="Prompt", exact=True), SCENE)
        fill(page.get_by_label("number input for Seconds"), str(size))
    page.wait_for_timeout(2000)
    return page


def until(page: Page, name: str, status: str) -> None:
    """Playwright's own waiting polls ever more slowly, which would count against Stop."""
    page.locator(f"#{name}-live .zs-status").evaluate(
        """(line, status) => new Promise((resolve) => {
          const check = () => new RegExp(status).test(line.textContent) && resolve();
          new MutationObserver(check).observe(line, { childList: true });
          check();
        })""",
        status,
    )


class Meter:
    """The main thread's CPU time. It is read between tasks, so no task took more than the most between two readings."""

    def __init__(self, page: Page) -> None:
        self.page, self.tools = page, page.context.new_cdp_session(page)
        self.tools.send("Performance.enable", {"timeDomain": "threadTicks"})
        page.evaluate(LONG_TASKS)
        self.readings = [self._read()]

    def until(self, condition: str) -> float:
        """Gives the milliseconds so far."""
        while True:
            over = self.tools.send("Runtime.evaluate", {"expression": f"Boolean({condition})"})["result"]["value"]
            self.readings.append(self._read())
            if over:
                return self.readings[-1] - self.readings[0]
            time.sleep(0.05)

    def longest(self) -> dict[str, int]:
        wall, cpu = self.page.evaluate("window.longest"), max(b - a for a, b in pairwise(self.readings))
        return {"longest_task_cpu_ms": round(min(cpu, wall)), "longest_task_wall_ms": round(wall)}

    def _read(self) -> float:
        found = {each["name"]: each["value"] for each in self.tools.send("Performance.getMetrics")["metrics"]}
        return (found["TaskDuration"] - found["DevToolsCommandDuration"]) * 1e3


def whole(browser: Browser, url: str, name: str, size: int) -> dict[str, Any]:
    """Work is counted from the press to the receipt. Video then plays to its end, and the file is downloaded."""
    page, within = visit(browser, url, name, size), f"document.querySelector('#{name}-live"
    meter, start = Meter(page), time.monotonic()
    page.locator(f"#{name}-live .zs-start").click()
    meter.until(f"!{within} .zs-play').disabled")
    page.locator(f"#{name}-live .zs-play").dispatch_event("click")  # noise does not play by itself
    work, seconds = meter.until(f"/Done|Failed/.test({within} .zs-status').textContent)"), time.monotonic() - start
    if name == "video":
        meter.until(f"{within} .zs-screen').ended")
    played, length = page.locator(f"#{name}-live .zs-seek").evaluate("bar => [Number(bar.value), Number(bar.max)]")
    found = gaps(page)
    with page.expect_download() as saving:
        page.locator(f"#{name}-live .zs-download").click()
    meter.until("true")
    row = {
        "output_seconds": round(length, 1),
        "megabits_a_second": round(saving.value.path().stat().st_size * 8 / 1e6 / length, 2),
        "delivered_in_seconds": round(seconds, 1),
        "played_seconds": round(played, 1),
        "gaps": found,
        "stalls": page.evaluate("window.stalls"),  # one with seconds buffered is the decoder's, short of CPU
        "work_ms": round(work),
        **meter.longest(),
    }
    page.close()
    return row


def stopping(browser: Browser, url: str, name: str, size: int, double: Any, after: float) -> dict[str, float]:
    """From the click until the engine is free, and until the page has the receipt."""
    page = visit(browser, url, name, size)
    for button in ("start", "play"):
        page.locator(f"#{name}-live .zs-{button}").click()
    page.locator(f"#{name}-live .zs-stop").hover()
    page.wait_for_timeout(after * 1e3)
    page.mouse.down()
    start = time.monotonic()
    page.mouse.up()
    until(page, name, "Stopped|Done|Failed")
    shown = time.monotonic()
    if "cancelled" not in page.locator(f"#{name}-receipt").inner_text():
        raise SystemExit("The run ended before Stop was pressed.")
    page.close()
    return {
        "stop_engine_ms": round((double.pace.ended[-1] - start) * 1e3),
        "stop_page_ms": round((shown - start) * 1e3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=list(SIZES))
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    doubles: dict[str, Any] = {"speech": SpeechDouble(REAL_TIME["speech"]), "video": VideoDouble(REAL_TIME["video"])}
    for double in doubles.values():
        double.load()
    load, rows = os.getloadavg()[0], []
    app = launch(
        Catalogue(doubles),
        Service(doubles),
        server_port=free_port(),
        prevent_thread_lock=True,
        quiet=True,
        mcp_server=False,
    )
    url = str(app.local_url)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for name in [args.only] if args.only else SIZES:
            tenth, full = (whole(browser, url, name, size) for size in (SIZES[name] // 10, SIZES[name]))
            late = 0.8 * full["output_seconds"] / REAL_TIME[name]
            row = {"workload": name, "size": SIZES[name], "real_time": round(REAL_TIME[name], 2), **full}
            row |= stopping(browser, url, name, SIZES[name], doubles[name], late)
            rows.append({**row, "work_ratio": round(full["work_ms"] / tenth["work_ms"], 1), "tenth": tenth})
            print(json.dumps(rows[-1]), flush=True)
        about = {"chromium": browser.version, "cores": os.cpu_count(), "load_before": round(load, 1)}
    app.close()
    result = {**about, "date": date.today().isoformat(), "rows": rows}
    args.out.write_text(json.dumps(result, indent=1) + "\n")
    if over := [f"{row['workload']} {key}" for row in rows for key, most in LIMITS.items() if row[key] > most]:
        raise SystemExit(f"Over the limit: {', '.join(over)}.")


if __name__ == "__main__":
    main()
