"""The page for one's own model, through Gradio's client."""

import base64
import io
import json
import re
import threading
import wave
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from optim import Options
from tests.helpers import ROOT, run, runner_for
from tests.hub import downloaded
from tests.optim.accelerator.test_generate import chat_model
from tests.space.platform import zero_gpu
from zerostream.compare import Compare, Outputs, report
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


def test_text_is_judged_by_the_models_outputs_and_an_argument_may_be_called_path():
    def classify(model, path: str = "batched"):
        return f"NEGATIVE ({model(torch.tensor([[5, len(path)]])).logits.softmax(-1).max():.6f})"

    workload = OwnModel(chat_model(), classify)
    *events, compared = Compare(workload.name, workload.request(), Options(), Options(int8=True), 1).run(
        runner_for(workload)
    )
    (outputs,) = (event for event in events if isinstance(event, Outputs))
    assert outputs.a != outputs.b
    assert (0 < compared.fidelity.latent_error < 0.1, compared.fidelity.acceptable) == (True, True)
    assert "batched" not in compared.dumps()


def test_there_is_no_floor_where_another_dtype_gives_another_output_altogether():
    def noisy(model):
        return torch.randn(64, generator=torch.Generator().manual_seed(model.dtype.itemsize))

    workload = OwnModel(chat_model(), noisy)
    *_, compared = Compare(workload.name, workload.request(), Options(), Options(int8=True), 1).run(
        runner_for(workload)
    )
    assert (compared.floor, compared.fidelity.latent_error) == (None, 0)


@pytest.mark.browser
def test_a_pipelines_pictures_are_compared_whole_with_their_psnr(browser, monkeypatch):
    from tests.frontends.page import driving
    from tests.optim.accelerator import pipes
    from zerostream.frontends.page import own_model

    def draw(pipe, prompt: str = pipes.PROMPT):
        return pipes.draw(pipe, 24, 16, prompt, output_type="pil", num_inference_steps=1)[0].resize((1024, 1536))

    def whole(picture):
        return picture.evaluate("""(image) => {
            const box = image.getBoundingClientRect(), holder = image.parentElement;
            const cropped = holder.scrollHeight > holder.clientHeight + 1 || holder.scrollWidth > holder.clientWidth;
            return !cropped && box.right <= innerWidth && Math.abs(box.height / box.width - 1.5) < 0.01;
        }""")

    monkeypatch.setitem(own_model.TABS, "model", None)
    quiet = {"prevent_thread_lock": True, "quiet": True, "mcp_server": False}
    app = own_model.launch_model(pipes.pipeline("flux"), draw, server_port=driving.benchmark.free_port(), **quiet)
    with closing(app), driving.visiting(browser, app.local_url) as page:
        pictures = driving.shown(page.get_by_alt_text("The output"))
        driving.shown(page.get_by_label("fp8", exact=True)).check()
        driving.expect(driving.shown(page.get_by_label("fp8_attention", exact=True))).not_to_be_checked()
        driving.run(page, "Run")
        assert whole(pictures)
        driving.expect(driving.part(page, "receipt").locator("li", has_text="transformer got fp8.")).to_be_visible()
        for tab in ("Ablate", "Compare"):
            driving.click(page, tab, "tab")
            ticked = driving.shown(page.get_by_role("checkbox", checked=True))
            assert [box.get_attribute("name") for box in ticked.all()] == ["fp8", "fusion", "steady_graph"]
        driving.slide(page, "Budget in seconds", 5)
        driving.run(page, "Run comparison")
        for words in ("transformer got fp8, fusion.", "Fidelity of the output"):
            driving.expect(driving.shown(page.get_by_text(words)).first).to_be_visible()
        assert [whole(picture) for picture in pictures.all()] == [True, True]
        driving.expect(driving.shown(page.get_by_text(re.compile(r"\d dB")).first)).to_be_visible()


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
