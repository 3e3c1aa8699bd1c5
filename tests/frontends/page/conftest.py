from contextlib import closing

import pytest


@pytest.fixture(scope="module")
def browser():
    from tests.frontends.page.driving import chromium

    with chromium() as opened:
        yield opened


@pytest.fixture
def line(site):
    from tests.frontends.page.driving import Line

    with closing(Line(site.url)) as opened:
        yield opened


@pytest.fixture
def page(browser, line):
    from tests.frontends.page.driving import visiting

    with visiting(browser, line.url) as opened:
        yield opened


@pytest.fixture
def client(site, tmp_path):
    with closing(pytest.importorskip("gradio_client").Client(site.url, verbose=False, download_files=tmp_path)) as made:
        yield made


@pytest.fixture(scope="package", autouse=True)
def _own_cache(tmp_path_factory):
    """These tests sweep the cache, which other processes must not share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(tmp_path_factory.mktemp("gradio")))
        yield


@pytest.fixture(autouse=True)
def _same_seeds(repeatable_seeds):
    """A form's seed is left empty."""
