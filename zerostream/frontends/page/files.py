"""Files that are handed to a client. They go into Gradio's cache, which it serves and clears."""

from __future__ import annotations

from gradio.context import LocalContext
from gradio.processing_utils import save_bytes_to_cache
from gradio.utils import get_upload_folder


def served(content: bytes, name: str) -> str:
    path = save_bytes_to_cache(content, name, get_upload_folder())
    if blocks := LocalContext.blocks.get(None):
        blocks.temp_files.add(path)
    return path
