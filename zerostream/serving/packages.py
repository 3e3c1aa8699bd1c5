"""Where a deployment's AOTI packages come from, and publishing them to a hub repository."""

from __future__ import annotations

import os
import re
from pathlib import Path

from optim import Store
from optim.aot.store import MANIFEST, PACKAGE, REPOSITORY, cache_folder
from optim.measure import tally
from zerostream.core.errors import RequestError
from zerostream.core.progress import say

COMMIT = re.compile(r"[0-9a-f]{40}")


def open_store(source: str | None = None, *, compile: bool = True) -> Store:
    """The store for `source`, or `$ZEROSTREAM_PACKAGES`: a folder, or `owner/repo@commit`.

    A repository is only read. What it lacks is compiled into the user's cache, which is also all that is left
    if the download fails.
    """
    source = (source or os.environ.get("ZEROSTREAM_PACKAGES", "")).strip()
    repository = None if Path(source).is_dir() else REPOSITORY.fullmatch(source)
    if repository is None:
        if Path(source).expanduser().is_file():
            raise RequestError(f"The packages' folder {source} is a file.")
        return Store(source or cache_folder(), compile=compile)
    repo_id, revision = repository.groups()
    if not COMMIT.fullmatch(revision or ""):
        raise RequestError(
            f"Packages are native code, so a repository must be pinned: write {repo_id}@ and a full commit hash."
            + ("" if revision is not None else f" For a new folder, write ./{repo_id}.")
        )
    return Store(cache_folder(), also=_download(repo_id, revision), compile=compile)


def publish(store: Store, repo_id: str) -> str:
    """Upload every intact package of `store` in one commit. Returns the source that `open_store` takes."""
    from huggingface_hub import CommitOperationAdd, HfApi

    if not REPOSITORY.fullmatch(repo_id) or "@" in repo_id:
        raise RequestError(f"Packages are published to a repository named owner/repo, not {repo_id!r}.")
    packages = store.packages()
    if not packages:
        raise RequestError(f"There are no packages to publish in {store.folder}.")
    files = [
        CommitOperationAdd(f"{home}/{file}", package.path.with_name(file))
        for home, package in packages.items()
        for file in (PACKAGE, MANIFEST)
    ]
    try:
        hub = HfApi()
        hub.create_repo(repo_id, exist_ok=True)
        commit = hub.create_commit(repo_id, files, commit_message="Add AOTI packages")
    except Exception as error:  # the hub client raises OSError, ValueError, RuntimeError and its HTTP library's own
        raise RequestError(f"The packages could not be published to {repo_id} ({tally.summary(error)}).") from error
    return f"{repo_id}@{commit.oid}"


def _download(repo_id: str, revision: str) -> list[str]:
    from huggingface_hub import snapshot_download

    try:
        return [snapshot_download(repo_id, revision=revision, allow_patterns=[f"*/{PACKAGE}", f"*/{MANIFEST}"])]
    except Exception as error:  # as above
        say(f"Going on without the packages of {repo_id}: {tally.summary(error)}")
        return []
