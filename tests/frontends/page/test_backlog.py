import pytest

streaming = pytest.importorskip("zerostream.frontends.page.streaming")


def test_the_backlog_repeats_recent_messages_and_stays_bounded(monkeypatch):
    monkeypatch.setattr(streaming, "BACKLOG_CHARACTERS", 3500)
    backlog = streaming.Backlog()
    values = [backlog.add({"pcm": str(index) * 1000}) for index in range(9)]
    assert list(values[2]["messages"]) == ["m0", "m1", "m2"]
    assert (values[8]["count"], list(values[8]["messages"])) == (9, ["m5", "m6", "m7", "m8"])
