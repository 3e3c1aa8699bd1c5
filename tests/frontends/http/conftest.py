from importlib.util import find_spec

import pytest

import zerostream

if not all(map(find_spec, ("openai", "starlette", "av", "gradio"))):
    collect_ignore_glob = ["test_*"]


@pytest.fixture(scope="session")
def workloads():
    from zerostream.serving.catalogue import load_catalogue

    return load_catalogue({"speech": "seeded-tiny", "text": "seeded-tiny"}).workloads


@pytest.fixture(scope="session")
def _shared(workloads):
    from tests.frontends.http.running import running

    with running(workloads) as server:
        yield server


@pytest.fixture
def server(_shared):
    """The routes alone, on loopback, with a key. No test may leave a stream behind."""
    _shared.receipts.clear()
    yield _shared
    _shared.settle()


@pytest.fixture(scope="module")
def calling(tmp_path_factory):
    """A server whose chat model calls the tools that it is offered."""
    from tests.frontends.http.running import running
    from tests.workloads.text.calling import Scripted, write_family

    with running({"text": Scripted(str(write_family(tmp_path_factory.mktemp("calling"), "qwen")))}) as server:
        yield server


@pytest.fixture(scope="session")
def solo():
    """The Python API's samples."""
    model = zerostream.load("speech", "seeded-tiny")
    return lambda text, **parameters: b"".join(chunk.pcm() for chunk in model.stream(text, **parameters))


@pytest.fixture(scope="session")
def solo_reply():
    """The Python API's text and receipt."""
    model = zerostream.load("text", "seeded-tiny")

    def reply(**parameters):
        stream = model.stream(**parameters)
        return model.join(stream), stream.receipt

    return reply
