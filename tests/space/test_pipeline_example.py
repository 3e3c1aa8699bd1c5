"""`examples/pipeline_space.py` under the real `spaces` code, with a small random FLUX in place of the download."""

import json

import pytest

from tests.helpers import ROOT
from tests.space.platform import zero_gpu

SOURCE = (ROOT / "examples/pipeline_space.py").read_text()


def test_the_docs_print_the_example_and_it_is_short():
    assert SOURCE in (ROOT / "docs/pipelines.md").read_text()
    assert len(SOURCE.splitlines()) <= 25


@pytest.mark.slow
def test_start_up_builds_the_packages_and_they_serve_every_visitors_size(tmp_path):
    gradio_client, image, _ = map(pytest.importorskip, ("gradio_client", "PIL.Image", "spaces"))
    small = SOURCE.replace("1024", "32").replace("256, 1536", "16, 96")
    (tmp_path / "app.py").write_text(f"import tests.space.cpu_pipeline\n{small}")
    (tmp_path / "sitecustomize.py").write_text(f"import os; os.chdir({str(tmp_path)!r})")
    settings = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "ZEROSTREAM_PACKAGES": str(tmp_path / "packages")}
    with zero_gpu(tmp_path, on_gpu=False, **settings) as (url, scheduler):
        client = gradio_client.Client(url, verbose=False, download_files=tmp_path)
        for size, warm in (((48, 16), False), ((64, 80), True), ((32, 32), False)):
            scheduler.idle = warm
            assert image.open(client.predict("a lighthouse in fog", *size, api_name="/draw")).size == size
    start, *requests = map(json.loads, (tmp_path / "tallies").read_text().splitlines())
    assert (start["paid"].count("compile"), len(requests), len(scheduler.workers)) == (2, 3, 3)
    for request in requests:
        assert "compile" not in request["paid"]
        assert request["counts"] == start["counts"]
        assert request["skipped"].keys() == {"steady_graph", "predictor_graph"}
    assert start["counts"].keys() == {"aoti", "fp8", "fusion"}
    assert requests[1]["paid"] == []
