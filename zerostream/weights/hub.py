"""Finding a checkpoint: in a folder, or on the hub."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from zerostream.core.errors import CheckpointError, DownloadError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")


@dataclass(frozen=True)
class Source:
    """A folder, or a hub repository at a revision."""

    name: str
    revision: str | None = None

    @classmethod
    def parse(cls, model: str, pinned: Mapping[str, str]) -> Source:
        """Read `FOLDER`, `ID` or `ID@REVISION`. An id in `pinned` gets the revision given there."""
        if model and Path(model).expanduser().is_dir():
            return cls(model)
        if not HUB_ID.fullmatch(model):
            raise CheckpointError(f"The model {model!r} is not a folder, a hub id (owner/name) or a seeded model.")
        name, _, revision = model.partition("@")
        return cls(name, revision or pinned.get(name, "main"))

    def fetch(self, patterns: Sequence[str]) -> Path:
        """The folder, with the files that match `patterns` downloaded into it."""
        if self.revision is None:
            return Path(self.name).expanduser()
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=list(patterns)))
        except Exception as error:  # the hub client raises OSError, ValueError, RuntimeError and its HTTP library's own
            lines = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
            cause = lines[0].rstrip(".").removesuffix(": None")[:200]
            raise DownloadError(f"{self.name} is not a local folder and could not be downloaded: {cause}.") from error
