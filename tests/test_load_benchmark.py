import io
import json

import numpy as np
import pytest

from benchmarks import load, soak_http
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
def test_among_every_troublemaker_the_bystanders_get_their_own_replies(tmp_path):
    with soak_http.server("seeded-tiny", tmp_path / "log") as url:
        result = soak_http.soak(url, seconds=3, bystanders=2, steps=2)
    assert soak_http.wrong_answers(result) == [], (tmp_path / "log").read_text()
