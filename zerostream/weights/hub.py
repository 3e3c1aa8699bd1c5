"""Finding a checkpoint: in a folder, or on the hub."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from zerostream.core.errors import CheckpointError, DownloadError
from zerostream.core.progress import say

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\S+)?")
PAUSES = (1, 2, 4, 8, 16)
"""Seconds before each further try of a download that failed for a passing reason."""
OUTAGE_SECONDS = 60
"""Once those are spent, downloads get one try each for this long, so that a machine with no network waits once."""

_gave_up = -math.inf


class RefusedError(DownloadError):
    """The hub has no model of the name that was given, or keeps it from this account. Only its user can mend that."""


@dataclass(frozen=True)
class Source:
    """A folder, or a hub repository at a revision."""

    name: str
    revision: str | None = None
    typed: bool = field(default=False, compare=False)
    """The name or the revision is a user's, not ours, so it may be wrong."""

    @classmethod
    def parse(cls, model: str, pinned: Mapping[str, str]) -> Source:
        """Read `FOLDER`, `ID` or `ID@REVISION`. An id in `pinned` gets the revision given there."""
        if model and Path(model).expanduser().is_dir():
            return cls(model)
        if not HUB_ID.fullmatch(model):
            raise CheckpointError(f"The model {model!r} is not a folder, a hub id (owner/name) or a seeded model.")
        name, _, revision = model.partition("@")
        return cls(name, revision or pinned.get(name, "main"), model not in pinned)

    def fetch(self, patterns: Sequence[str]) -> Path:
        """The folder, with the files that match `patterns` downloaded into it."""
        global _gave_up
        if self.revision is None:
            return Path(self.name).expanduser()
        from huggingface_hub import snapshot_download

        pauses = list(PAUSES) if time.monotonic() - _gave_up > OUTAGE_SECONDS else []
        while True:
            try:
                return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=list(patterns)))
            except Exception as error:  # the client raises OSError, ValueError, RuntimeError and its HTTP library's own
                failure = self._failure(error)
                if not _is_transient(error):
                    raise failure from error
                if not pauses:
                    _gave_up = time.monotonic()
                    raise failure from error
                say(f"      {failure} Trying again in {pauses[0]} s.")
                time.sleep(pauses.pop(0))

    def _failure(self, error: Exception) -> DownloadError:
        from huggingface_hub import errors

        access = f"accept its licence at https://huggingface.co/{self.name}, and set HF_TOKEN to that account's token"
        advice = {
            errors.GatedRepoError: f"it is gated, so {access}",
            errors.RevisionNotFoundError: f"it has no revision {self.revision!r}",
            # To a stranger, the hub says the same of a private model as of one that does not exist.
            errors.RepositoryNotFoundError: f"the hub has no such model. Check the name or, if it is private, {access}",
            errors.HFValidationError: "that is not a valid hub id",
        }
        refusal = next(
            (said for cause in _causes(error) for kind, said in advice.items() if isinstance(cause, kind)), ""
        )
        lines = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
        cause = refusal or lines[0].rstrip(".").removesuffix(": None")[:200]
        if not refusal and _status(error) in (401, 403):
            refusal = cause = f"{cause}. Check the name or, if it is gated or private, {access}"
        kind = RefusedError if refusal and self.typed else DownloadError
        return kind(f"{self.name} is not a local folder and could not be downloaded: {cause}.")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: Exception) -> int | None:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response.status_code for response in responses if response is not None), None)


def _is_transient(error: Exception) -> bool:
    """A busy or broken hub, or a lost connection. Not a refusal, offline mode, a bad name or a fault of the disk."""
    from huggingface_hub import constants

    if (status := _status(error)) is not None:
        return status in (408, 429) or status >= 500
    # By name, as the client's HTTP library changes between its releases. Xet reports every failure as a RuntimeError.
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    lost = kinds & {"TransportError", "ConnectionError", "TimeoutError", "RuntimeError"}
    return bool(lost) and not constants.HF_HUB_OFFLINE
