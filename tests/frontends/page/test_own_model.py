"""The page for one's own model, through Gradio's client."""

import base64
import io
import json
import threading
import wave
from pathlib import Path

import numpy as np
import pytest
import torch

from optim import Options
from tests.helpers import ROOT, run, runner_for
from tests.hub import downloaded
from tests.optim.accelerator.test_generate import chat_model
from tests.space.platform import zero_gpu
from zerostream.compare import report
from zerostream.workloads.own_model import OwnModel

gradio_client = pytest.importorskip("gradio_client")


def complete(model, prompt: str, tokens=3, notes: Path = None):  # noqa: RUF013
    ids = torch.tensor([[ord(letter) % 99 for letter in prompt + (notes.read_text() if notes else "")]])
    return f"<b>{model.generate(ids, max_new_tokens=tokens, do_sample=True).tolist()}"


@pytest.fixture(scope="module")
def client():
    from zerostream.frontends.page import own_model

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(own_model.TABS, "model", None)  # so that it is taken out again
        page = own_model.launch_model(chat_model(), complete, prevent_thread_lock=True, quiet=True, mcp_server=False)
        yield gradio_client.Client(page.local_url, verbose=False)
        page.close()


def test_a_call_gives_the_functions_own_result_and_a_receipt(client, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("abd")
    given = {"tokens": 5, "notes": gradio_client.handle_file(notes), "seed": 4, "use": "fusion,steady_graph"}
    text, receipt = client.predict("Hi", **given, api_name="/model")
    model = chat_model()
    torch.manual_seed(4)
    assert text == complete(model, "Hi", 5, notes)
    assert (receipt["engaged"], list(receipt["skipped"]), receipt["tokens"]) == (["fusion"], ["steady_graph"], 5)


@pytest.mark.parametrize(("given", "words"), [({}, "prompt is missing"), ({"prompt": "a", "tokens": 1.5}, "whole")])
def test_bad_input_is_refused_by_name(client, given, words):
    with pytest.raises(gradio_client.exceptions.AppError, match=words):
        client.predict(**given, api_name="/model")


def test_compare_and_ablate_give_reports_that_open(client, tmp_path):
    compared = client.predict("Hi", b="fp8", budget=1, api_name="/compare_model")
    assert 0 < compared["floor"]["kl"] < compared["fidelity"]["kl"] < 0.1
    (tmp_path / "saved.json").write_text(
        json.dumps(client.predict("Hi", use="int8", budget=1, api_name="/ablate_model"))
    )
    assert report.load(tmp_path / "saved.json").arms[1].engaged == ["int8"]


def output(function, options=Options()):  # noqa: B008
    workload = OwnModel(chat_model(), function)
    result = run(runner_for(workload), workload.request(), options)
    return workload.join(result.chunks), result.receipt


def test_a_generator_streams_and_its_thread_is_in_the_receipt():
    def threaded(model):
        thread = threading.Thread(target=lambda: model.generate(torch.tensor([[5]]), max_new_tokens=2))
        thread.start()
        yield "one "
        thread.join()
        yield "two"

    text, receipt = output(threaded, Options(int8=True))
    assert (text, receipt.engaged) == ("one two", ["int8"])


def test_pictures_and_sounds_are_sent_as_files():
    image = pytest.importorskip("PIL.Image")

    def decoded(value):
        return io.BytesIO(base64.b64decode(output(lambda model: value)[0].partition(",")[2]))

    assert image.open(decoded(image.new("RGB", (3, 2), "red"))).getpixel((2, 1)) == (255, 0, 0)
    with wave.open(decoded((8000, np.array([0.5, -2.0])))) as sound:
        assert (sound.getframerate(), np.frombuffer(sound.readframes(9), "<i2").tolist()) == (8000, [16384, -32767])


@pytest.mark.parametrize("function", [lambda model, use: 0, lambda model, sizes=(1, 2): 0, lambda model, *rest: 0])
def test_a_function_that_the_page_cannot_call_is_refused_at_once(function):
    with pytest.raises(TypeError, match="The page"):
        OwnModel(chat_model(), function)


@pytest.mark.slow
def test_the_documented_page_runs_on_zero_gpu(tmp_path):
    pytest.importorskip("spaces")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = (ROOT / "examples/own_page.py").read_text()
    assert (source in (ROOT / "docs/library.md").read_text(), len(source.splitlines()) <= 15) == (True, True)
    (tmp_path / "app.py").write_text(source.replace(name, downloaded(name)))
    # The Space's app.py, which the stand-in for a GPU runs from its working directory.
    (tmp_path / "sitecustomize.py").write_text(f"import os; os.chdir({str(tmp_path)!r})")
    with zero_gpu(tmp_path, on_gpu=False, PYTHONPATH=f"{tmp_path}:{ROOT}") as (url, scheduler):
        text, receipt = gradio_client.Client(url, verbose=False).predict(tokens=4, use="int8", api_name="/model")
    assert text.startswith("The sea is salty because ")
    assert (receipt["engaged"], receipt["tokens"], len(scheduler.workers)) == (["int8"], 4, 1)
