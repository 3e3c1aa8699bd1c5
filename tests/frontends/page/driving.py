"""Driving the page in Chromium."""

import json
import shutil
import socket
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from zerostream.serving.catalogue import Catalogue
from zerostream.serving.service import Service

playwright = pytest.importorskip("playwright.sync_api")
ui = pytest.importorskip("zerostream.frontends.page")
benchmark = pytest.importorskip("benchmarks.page")
expect, fill = playwright.expect, benchmark.fill
IN_A_BROWSER = [pytest.mark.browser, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")]
HOSTILE = '<img src=x onerror="window.hacked = 1">${window.hacked = 1}{{x}}'
TOKEN_LIMIT, FRAME_LIMIT = (f"Cut short: it reached the {step} limit." for step in ("token", "frame"))
REPEAT = "Fill the form to repeat this"
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 664}


@contextmanager
def launched(workloads, gpu=None, **options):
    catalogue = workloads if isinstance(workloads, Catalogue) else Catalogue(workloads)
    for workload in catalogue.workloads.values():
        workload.load()
    service = Service(catalogue.workloads)
    options["server_port"] = benchmark.free_port()
    app = ui.launch(catalogue, gpu or service, prevent_thread_lock=True, quiet=True, mcp_server=False, **options)
    try:
        yield SimpleNamespace(url=app.local_url, app=app, service=service, **catalogue.workloads)
    finally:
        service.close()
        app.close(verbose=False)


@contextmanager
def chromium(*flags):
    with playwright.sync_playwright() as driver:
        expect.set_options(timeout=60_000)
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=[*benchmark.QUIET, *flags])


@contextmanager
def visiting(browser, url, **looks):
    page, errors = browser.new_page(**{"viewport": DESKTOP, **looks}), []
    page.set_default_timeout(60_000)
    page.route(lambda to: not to.startswith(("http://127.0.0.1", "blob:", "data:")), lambda route: route.abort())
    page.on("pageerror", lambda error: errors.append(error))
    page.add_init_script(benchmark.WATCH)
    try:
        page.goto(url)
        yield page
        assert (errors, page.evaluate("window.hacked")) == ([], None)
    finally:
        page.close()


def shown(locator):
    return locator.locator("visible=true")


def click(page, name, role="button"):
    target = shown(page.get_by_role(role, name=name, exact=True))
    target.click()
    if role == "tab":
        benchmark.settle(target)


def box(page, name):
    return shown(page.get_by_role("textbox", name=name, exact=True))


def slide(page, name, value):
    number = shown(page.get_by_label(f"number input for {name}"))
    fill(number, str(value))
    number.blur()
    expect(shown(page.get_by_label(f"range slider for {name}"))).to_have_value(str(value))


def part(page, name):
    return shown(page.locator(f".zs-{name}"))


def run(page, verb, status="Done."):
    click(page, verb)
    expect(part(page, "status")).to_have_text(status)


def unfold(page, *names):
    for name in names:
        accordion = shown(page.get_by_role("button", name=name))
        accordion.click()
        benchmark.settle(accordion)


def receipt_of(page):
    return json.loads(part(page, "receipt").locator("details pre").text_content())


def downloaded(page, name):
    with page.expect_download() as saving:
        click(page, name, "link")
    return saving.value.path().read_bytes()


def upload(page, button, path):
    with page.expect_file_chooser() as choosing:
        click(page, button)
    choosing.value.set_files(path)


class Line:
    """A connection to the app that can be cut. It counts the bytes that go to the browser."""

    def __init__(self, url):
        self._app, self._listener = urlsplit(url).port, socket.create_server(("127.0.0.1", 0))
        self.url, self.up, self.carried, self._open = (
            f"http://127.0.0.1:{self._listener.getsockname()[1]}/",
            True,
            0,
            [],
        )
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.up = False
        while self._open:
            with self._open.pop() as end, suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def lead_to(self, url):
        """As if the server had been started again."""
        self.cut()
        self._app, self.up = urlsplit(url).port, True

    def close(self):
        self._open.append(self._listener)
        self.cut()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                if not self.up:
                    near.close()
                    continue
                far = socket.create_connection(("127.0.0.1", self._app))
                self._open += [near, far]
                for ends in ((near, far, 0), (far, near, 1)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target, counted):
        with suppress(OSError):
            while content := source.recv(2**16):
                self.carried += counted * len(content)
                target.sendall(content)
            target.shutdown(socket.SHUT_WR)
