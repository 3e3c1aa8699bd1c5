import json

import pytest

from benchmarks import chat


def test_only_the_tokens_within_the_measurement_count():
    assert chat.Reply(-1, [-0.5, 0.5, 1.5, 2.5], {"completion_tokens": 12}).tokens_within(2) == 6
    assert chat.Reply(0, [0.5]).tokens_within(2) == 0


@pytest.mark.slow
def test_it_starts_a_server_on_a_folder_that_it_writes_and_measures_it(tmp_path):
    flags = "--models seeded-tiny --only --scenes first --seconds 3 --processes 1 --no-warm-up"
    places = ["--folders", str(tmp_path), "--out", str(tmp_path / "chat.json")]
    chat.main([*flags.split(), *places, "--server", f"ours={chat.SERVE}"])
    (row,) = json.loads((tmp_path / "chat.json").read_text())["rows"]
    assert (row["server"], row["prompt_tokens"], row["errors"]) == ("ours", 3005, 0)
    assert row["tokens_per_second"] > 0
