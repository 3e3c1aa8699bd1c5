"""`python app.py` with every workload, as its default processes and paths serve them."""

import base64

import pytest

from tests.app import serving
from tests.helpers import eventually
from tests.oracle.cases import FIXTURES
from zerostream.workloads.registry import WORKLOADS

gradio_client = pytest.importorskip("gradio_client")


@pytest.mark.slow
def test_it_serves_all_four_workloads_and_a_call_and_a_seed_repeats_in_any_company(device, tmp_path):
    from tests.calls import spoken
    from tests.frontends.http.running import Running

    hidden, path = ({"CUDA_VISIBLE_DEVICES": ""}, "single") if device.type == "cpu" else ({}, "batched")
    models = ",".join(f"{name}=seeded-tiny" for name in WORKLOADS)
    with serving(["app.py"], tmp_path, ZEROSTREAM_MODELS=models, **hidden) as url:
        client, server = gradio_client.Client(url, verbose=False, download_files=tmp_path), Running(url)
        eventually(lambda: server.http.get("/health").status_code == 200, 400)
        asked = {
            "speech": {"text": "Hi.", "max_frames": 3},
            "text": {"prompt": "Hi", "max_tokens": 3},
            "video": {"prompt": "A river.", "blocks": 3},
            "transcription": {"file": gradio_client.handle_file(FIXTURES / "turns" / "yes.opus")},
        }
        for name, given in asked.items():
            receipt = client.predict(**given, use="fusion", api_name=f"/{name}")[1]
            assert (receipt["engaged"], receipt.get("kernel_path", "single")) == (["fusion"], "single")

        with server.endless():
            among = server.speak(seed=None, response_format="mp3")
        assert (
            server.speak(seed=int(among.headers["x-zerostream-seed"]), response_format="mp3").content == among.content
        )

        with server.talk("/v1/realtime") as talk:
            talk.send(type="session.update", session={"max_output_tokens": 6, "max_frames": 3})
            talk.send(type="input_audio_buffer.append", audio=base64.b64encode(spoken(0.5, "name", 1)).decode())
            receipts = talk.until(lambda event: event["type"] == "response.done")[-1]["response"]["receipt"]["receipts"]
        paths = {name: receipt["kernel_path"] for name, receipt in receipts.items()}
        assert paths == {"transcription": path, "text": "batched", "speech": path}
