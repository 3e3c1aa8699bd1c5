import io
import json

import numpy as np
import pytest

from benchmarks import conversation, load, soak_http
from benchmarks.playtime import FORMATS, playtime
from zerostream.media.encoders import AudioEncoder

av = pytest.importorskip("av")


@pytest.mark.parametrize("format", FORMATS[1:])
def test_the_sound_that_it_counts_in_a_piece_is_what_ffmpeg_decodes(format):
    noise = np.random.default_rng(0).integers(-3000, 3000, (5, 9600), dtype="<i2")
    encoder, held, sent = AudioEncoder(format), playtime(format), b""
    for samples in noise:
        sent += (piece := encoder.add(samples.tobytes()))
        with av.open(io.BytesIO(sent)) as file:
            decoded = sum(frame.samples / frame.sample_rate for frame in file.decode(audio=0))
        assert held(piece) == pytest.approx(decoded, abs=0.01)


@pytest.mark.slow
def test_it_measures_a_real_server(tmp_path):
    flags = "--model seeded-tiny --rows text:1 mp3:2 seeded:2 overload --frames 4 --processes 1 --seconds 3"
    load.main([*flags.split(), "--flags=--no-page --path batched", "--out", str(tmp_path / "load.json")])
    result = json.loads((tmp_path / "load.json").read_text())
    *closed, overload = result["rows"]
    assert {served["kernel_path"] for served in result["served"].values()} == {"batched"}
    assert [(row["throughput"] > 0, row["errors"]) for row in closed] == [(True, 0)] * 3
    assert overload["rate"] == round(2 * max(row["throughput"] for row in closed[1:]) / 0.32)


@pytest.mark.slow
@pytest.mark.early
def test_among_every_troublemaker_the_bystanders_get_their_own_replies(tmp_path):
    with soak_http.server("seeded-tiny", tmp_path / "log") as url:
        result = soak_http.soak(url, seconds=3, bystanders=2, steps=2)
    assert soak_http.wrong_answers(result) == [], (tmp_path / "log").read_text()


@pytest.mark.slow
def test_it_holds_calls_with_a_real_server_whose_pipelines_have_a_process_of_their_own(tmp_path):
    models = ",".join(f"{name}=seeded-tiny" for name in ("transcription", "text", "speech"))
    flags = f"--models {models} --rows none:2 --seconds 8 --prompt-tokens 20 --frames 2 --processes 1"
    conversation.main([*flags.split(), "--out", str(tmp_path / "out.json"), "--log", str(tmp_path / "log")])
    (row,) = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert (row["turns"] > 0, row["errors"]) == (True, []), (tmp_path / "log").read_text()
    assert row["from_speech_ms"][0] > 100


@pytest.mark.parametrize(
    ("p95", "longest", "over"), [(105, 700, {}), (110, 200, {"p95": 5}), (80, 750, {"longest": 50})]
)
def test_the_soak_over_http_says_by_how_much_a_wait_grew_too_long(p95, longest, over):
    quiet, troubled = {"p95": 80, "longest": 200}, {"p95": p95, "longest": longest}
    assert soak_http.overruns({"quiet": {"wait_ms": quiet}, "troubled": {"wait_ms": troubled}}) == over
