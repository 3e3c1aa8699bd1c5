"""Uploads, and the files that are handed to a client. They lie in Gradio's cache, which serves them."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from gradio.context import LocalContext
from gradio.processing_utils import save_bytes_to_cache
from gradio.utils import get_upload_folder

KEEP_SECONDS = 3600.0
SWEEP_SECONDS = 60.0
FOLDER = "zerostream-files"


def served(content: bytes, name: str) -> str:
    path = save_bytes_to_cache(content, name, get_upload_folder())
    if blocks := LocalContext.blocks.get(None):
        blocks.upload_file_set.add(path)  # what Gradio deletes when the app ends
    return path


def served_url(content: bytes, name: str) -> str:
    """Relative to the page."""
    return f"gradio_api/file={quote(served(content, name))}"


def own_cache() -> Path:
    """Give Gradio's cache a folder that no other program uses, so that all of it may be swept."""
    folder = Path(get_upload_folder())
    if folder.name != FOLDER:
        folder /= FOLDER
        os.environ["GRADIO_TEMP_DIR"] = str(folder)
    return folder.resolve()


def sweep(folder: Path, keep: Collection[str]) -> None:
    """Go by the disk: Gradio's own clean-up knows only the files that its components made, in this process."""
    oldest = time.time() - KEEP_SECONDS
    for parent, _, names in os.walk(folder, topdown=False):
        with suppress(OSError):
            idle = os.stat(parent).st_mtime < oldest  # a new folder is about to get its file
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    if str(path) not in keep and path.lstat().st_ctime < oldest:
                        path.unlink()
            if idle and Path(parent) != folder:
                os.rmdir(parent)
