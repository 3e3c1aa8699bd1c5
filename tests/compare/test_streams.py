import json

import pytest

from tests.helpers import NONE
from zerostream.compare import Compare
from zerostream.core.errors import RequestError
from zerostream.frontends.cli import main
from zerostream.workloads.batch import Batch
from zerostream.workloads.text import Text


@pytest.mark.parametrize("command", [["compare", "text", "--b", "fusion"], ["ablate", "text", "--use", "fusion"]])
def test_several_streams_are_timed_in_one_batch_and_their_rates_added(command, monkeypatch, capsys):
    sizes, step = set(), Batch.step
    monkeypatch.setattr(Batch, "step", lambda self, sessions: sizes.add(len(sessions)) or step(self, sessions))
    main([*command, "Hi", "--model", "seeded-tiny", "--max-tokens", "4", "--streams", "3", "--budget", "2", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert sizes == {1, 3}
    assert any("3 streams ran at once" in note for note in report["context"]["notes"])
    assert {arm["arrivals"][-1][1] for arm in report["arms"]} == {3 * report["context"]["steps"]}
    assert report["arms"][-1]["engaged"] == ["fusion"]


@pytest.mark.parametrize(
    ("streams", "path", "message"), [(0, "auto", "1 to 256"), (257, "auto", "1 to 256"), (2, "single", "batched path")]
)
def test_a_number_that_cannot_be_measured_is_refused(streams, path, message):
    with pytest.raises(RequestError, match=message):
        Compare("text", Text("seeded-tiny").request("Hi", path=path), NONE, NONE, streams=streams)
