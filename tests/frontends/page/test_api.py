"""`python app.py`, through `gradio_client`. On a GPU, speech is full size and all on."""

import asyncio
import base64
import wave
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app import serving

gradio_client = pytest.importorskip("gradio_client")


@pytest.fixture(scope="module")
def client(device, tmp_path_factory):
    models = f"speech={'seeded' if device.type == 'cuda' else 'seeded-tiny'},text=seeded-tiny"
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.type == "cpu" else {}
    folder = tmp_path_factory.mktemp("app")
    with serving(["app.py"], folder, ZEROSTREAM_MODELS=models, **hidden) as url:
        yield gradio_client.Client(url, verbose=False, download_files=folder / "downloads")


def streamed(client, *args, **kwargs):
    job = client.submit(*args, **kwargs)
    job.result()
    return job.outputs()


def test_the_stream_and_the_file_hold_the_same_sound(client, device):
    path, receipt = client.predict("Hello there.", seed=7, max_frames=9, api_name="/speech")
    assert (receipt["steps"], receipt["skipped"]) == (9, {})
    assert receipt["engaged"] == (["fp8", "fusion", "steady_graph", "predictor_graph"] if device.type == "cuda" else [])
    *chunks, last = streamed(client, "Hello there.", seed=7, max_frames=9, api_name="/speech_stream")
    assert [chunk["steps"] for chunk in chunks] == [1, 3, 7, 9]
    assert last["receipt"]["setup"] == {}
    with wave.open(path) as file:
        assert file.readframes(10**6) == b"".join(base64.b64decode(chunk["pcm"]) for chunk in chunks)


def test_the_text_stream_adds_up_to_the_reply(client):
    given = {"seed": 1, "max_tokens": 40, "use": "fusion"}
    reply, receipt = client.predict("Hello", **given, api_name="/text")
    messages = streamed(client, "Hello", **given, api_name="/text_stream")
    assert "".join(message.get("text", "") for message in messages) == reply == receipt["text"]
    assert receipt["engaged"] == ["fusion"]


def test_a_comparison_and_an_ablation_that_fills_in(client):
    report = client.predict("Hello", max_tokens=4, a="none", b="none", budget=5, api_name="/compare_text")
    assert (report["kind"], report["fidelity"]["kl"]) == ("comparison", 0)
    report = client.predict("Hello", max_tokens=4, b="none", budget=5, streams=2, api_name="/compare_text")
    assert any("2 streams" in note for note in report["context"]["notes"])
    reports = streamed(client, "Hello", max_tokens=4, use="fp8,fusion", api_name="/ablate_text")
    assert [report["context"]["rounds"] for report in reports[:3]] == [2, 3, 4]
    assert [report["complete"] for report in reports] == [False] * (len(reports) - 1) + [True]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"text": " "}, "The text is empty."),
        ({"text": "Hi", "language": "<b>"}, "Unknown language '&lt;b&gt;'"),
        ({"text": "Hi", "use": "fp4"}, "Unknown switch 'fp4'"),
        ({"text": "Hi", "seed": "x"}, "The seed must be"),
    ],
)
def test_bad_input_gets_its_message(client, given, cause):
    with pytest.raises(gradio_client.exceptions.AppError, match=cause):
        client.predict(**given, api_name="/speech")


def test_the_endpoints_are_documented_mcp_tools(client):
    streamable_http = pytest.importorskip("mcp.client.streamable_http")
    from mcp import ClientSession

    async def converse():
        async with (
            streamable_http.streamablehttp_client(f"{client.src}gradio_api/mcp/") as (reading, writing, _),
            ClientSession(reading, writing) as session,
        ):
            await session.initialize()
            calls = [
                ("text", {"prompt": "Hi", "max_tokens": 3, "seed": 1}),
                ("speech", {"text": "Hi", "max_frames": 2}),
            ]
            return (await session.list_tools()).tools, [await session.call_tool(*call) for call in calls]

    with ThreadPoolExecutor(1) as pool:  # the browser tests keep an event loop on this thread
        tools, (reply, sound) = pool.submit(asyncio.run, converse()).result()
    assert {"speech", "speech_stream", "compare_speech", "ablate_text"} <= {tool.name for tool in tools}
    for tool in tools:
        assert tool.description
        assert [name for name, schema in tool.inputSchema["properties"].items() if not schema.get("description")] == []
    assert client.predict("Hi", max_tokens=3, seed=1, api_name="/text")[0] in reply.content[0].text
    assert "speech.wav" in sound.content[0].text
