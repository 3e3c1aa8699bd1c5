"""Packages from a folder or a hub repository. The hub is a mock, and the packages are stand-in bytes."""

import shutil
from fnmatch import fnmatch
from types import SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import pytest

from optim import Store
from optim.aot.store import Target
from zerostream.core.errors import RequestError
from zerostream.serving.packages import open_store, publish

COMMIT = "0123456789abcdef" * 2 + "01234567"
TARGET = Target("sm_120", "2.13.0+cu130", "abc")


def add(store, name):
    def build(path):
        path.write_text(name)
        return {"fp8": 4}

    return store.add(name, TARGET, build)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Keeps what is committed, and hands it back at that commit."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("ZEROSTREAM_PACKAGES", raising=False)
    held = {}

    def commit(repo_id, operations, **options):
        held[repo_id, COMMIT] = {added.path_in_repo: added.path_or_fileobj for added in operations}
        return SimpleNamespace(oid=COMMIT)

    def download(repo_id, *, revision, allow_patterns):
        if (repo_id, revision) not in held:
            raise OSError("Repository not found\nand much more")
        for name, source in held[repo_id, revision].items():
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, tmp_path / "snapshot" / name)
        return str(tmp_path / "snapshot")

    api = create_autospec(huggingface_hub.HfApi)
    api.return_value.create_commit.side_effect = commit
    fetch = create_autospec(huggingface_hub.snapshot_download, side_effect=download)
    monkeypatch.setattr(huggingface_hub, "HfApi", api)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fetch)
    return SimpleNamespace(api=api.return_value, fetch=fetch, held=held)


def test_what_is_published_is_found_again_and_nothing_else_goes(hub, tmp_path, monkeypatch):
    store = Store(tmp_path / "built", also=[tmp_path / "earlier"])
    add(store, "Layer.fp8-1")
    add(Store(tmp_path / "earlier"), "Layer-2")
    add(store, "Damaged-3").path.write_text("other bytes")
    (store.folder / "notes.txt").write_text("private")
    source = publish(store, "owner/packages")
    assert source == f"owner/packages@{COMMIT}"
    assert set(hub.held["owner/packages", COMMIT]) == {
        f"{name}/{TARGET}/{file}" for name in ("Layer.fp8-1", "Layer-2") for file in ("package.pt2", "manifest.json")
    }

    monkeypatch.setenv("ZEROSTREAM_PACKAGES", source)
    opened = open_store(compile=False)
    found = opened.find("Layer.fp8-1", TARGET)
    assert (found.path.read_text(), found.counts, opened.compile) == ("Layer.fp8-1", {"fp8": 4}, False)
    assert found.path.is_relative_to(tmp_path / "snapshot")
    assert opened.folder == Store().folder == tmp_path / "cache/zerostream/aoti"


@pytest.mark.parametrize("source", ["packages", "./new/packages", "there/already", "a b/c"])
def test_a_folder_needs_no_hub(hub, tmp_path, source):
    (tmp_path / "there/already").mkdir(parents=True)
    assert add(open_store(source), "Layer-1").path.resolve().is_relative_to(tmp_path / source)
    hub.fetch.assert_not_called()


@pytest.mark.parametrize("revision", ["", "@", "@main", "@0123456"])
def test_a_repository_must_be_pinned_to_a_commit(hub, revision):
    with pytest.raises(RequestError, match="must be pinned"):
        open_store(f"owner/packages{revision}")
    hub.fetch.assert_not_called()


def test_a_failed_download_leaves_a_working_store_and_one_line(capsys):
    store = open_store(f"owner/absent@{COMMIT}")
    assert capsys.readouterr().err == "Going on without the packages of owner/absent: OSError: Repository not found\n"
    assert add(store, "Layer-1") == store.find("Layer-1", TARGET)


def test_publishing_fails_in_one_line(hub, tmp_path):
    store = Store(tmp_path / "built")
    with pytest.raises(RequestError, match="no packages to publish"):
        publish(store, "owner/packages")
    add(store, "Layer-1")
    with pytest.raises(RequestError, match="named owner/repo"):
        publish(store, "owner/packages@main")
    hub.api.create_repo.assert_not_called()
    hub.api.create_repo.side_effect = OSError("401 Unauthorized\nand much more")
    with pytest.raises(RequestError, match=r"published to owner/packages \(OSError: 401 Unauthorized\)\.$"):
        publish(store, "owner/packages")
