import json

import pytest

from benchmarks import load


@pytest.mark.slow
def test_it_measures_a_real_server(tmp_path):
    pytest.importorskip("uvicorn")
    flags = "--model seeded-tiny --use fusion --clients 2 --rates --text-clients 1 --frames 2 --processes 1 --seconds 3"
    load.main([*flags.split(), "--out", str(tmp_path / "load.json")])
    result = json.loads((tmp_path / "load.json").read_text())
    text, speech, overload = result["rows"]
    assert {served["kernel_path"] for served in result["served"].values()} == {"batched"}
    assert min(text["throughput"], speech["throughput"]) > 0
    assert text["errors"] == speech["errors"] == 0
    assert overload["rate"] == round(2 * speech["throughput"] / 0.16)
