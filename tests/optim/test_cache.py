import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from optim import Tally
from optim.cache import Cache
from zerostream.workloads.speech.codec import shared as shared_codec
from zerostream.workloads.speech.config import SEEDED


def racing(build, get):
    """The results of four threads that call `get` at once. `build` waits in vain for a second builder."""
    builders = threading.Barrier(2)

    def slow(*args):
        with pytest.raises(threading.BrokenBarrierError):
            builders.wait(0.2)
        return build(*args)

    with ThreadPoolExecutor(4) as pool:
        return set(pool.map(lambda _: get(slow), range(4)))


def test_threads_that_ask_at_once_get_one_thing():
    cache = Cache()
    assert len(racing(object, lambda build: cache.get("key", build))) == 1


def test_two_first_requests_get_one_codec(monkeypatch):
    codecs = shared_codec.Codecs()

    def get(build):
        monkeypatch.setattr(shared_codec, "SharedCodec", build)
        return codecs.get(SEEDED["seeded-tiny"], None)

    assert len(racing(shared_codec.SharedCodec, get)) == 1


def test_a_failure_is_not_kept_and_an_evicted_entry_is_paid_for_again():
    cache = Cache("upload")
    with pytest.raises(ZeroDivisionError):
        cache.get("key", lambda: 1 / 0)
    tallies = [Tally() for _ in range(3)]
    for index, counted in enumerate(tallies):
        with counted.active():
            assert cache.get("key", lambda index=index: index) == (0, 0, 2)[index]
        if index == 1:
            next(iter(counted.used)).evict()
    assert [(len(counted.paid), len(counted.used)) for counted in tallies] == [(1, 1), (0, 1), (1, 1)]
