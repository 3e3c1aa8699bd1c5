"""The docs' pictures of the page. Text runs on its trained model, on whatever device there is.

python -m benchmarks.screenshots
"""

from __future__ import annotations

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.load import free_port
from benchmarks.page import QUIET, until
from zerostream.frontends.page import Presets, launch
from zerostream.serving.catalogue import load_catalogue
from zerostream.serving.service import Service

IMAGES = Path(__file__).parents[1] / "docs" / "images"
TINY = "seeded-tiny"


def main() -> None:
    catalogue = load_catalogue({"speech": TINY, "video": TINY, "text": None, "transcription": TINY})
    service, presets = Service(catalogue.workloads), Presets(seed=1, temperature=0)
    url = str(launch(catalogue, service, presets, server_port=free_port(), prevent_thread_lock=True).local_url)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.route(lambda to: not to.startswith((url, "blob:", "data:")), lambda route: route.abort())
        page.goto(url)
        for prompt in ("What is the capital of France?", "Name one museum there."):
            page.get_by_role("textbox", name="Prompt", exact=True).fill(prompt)
            page.locator("#text-live .zs-start").click()
            until(page, "text", "Done")
        page.screenshot(path=IMAGES / "page.png")
        page.set_viewport_size({"width": 1280, "height": 1180})
        page.get_by_role("tab", name="Results").click()
        page.get_by_role("radio", name="Speech comparison").check()
        page.get_by_text("When the chunks arrived").wait_for()
        page.screenshot(path=IMAGES / "comparison.png")


if __name__ == "__main__":
    main()
