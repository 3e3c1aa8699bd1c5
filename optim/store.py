"""AOTI packages on disk: `<folder>/<block>-<signature>/<target>/{package.pt2,manifest.json}`."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

PACKAGE, MANIFEST = "package.pt2", "manifest.json"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Target:
    """What a package was built for. AOTI itself only warns about a mismatch, or says nothing."""

    architecture: str
    torch: str
    code: str

    def __str__(self) -> str:
        return f"{self.architecture}-torch{self.torch}-{self.code}"


@dataclass(frozen=True)
class Package:
    path: Path
    counts: dict[str, int]
    """The optimisations that were traced into it."""


class Store:
    """A folder of packages: by default `$ZEROSTREAM_PACKAGES`, or else `zerostream/aoti` in the user's cache."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = Path(folder or os.environ.get("ZEROSTREAM_PACKAGES") or cache / "zerostream" / "aoti")

    def find(self, name: str, target: Target) -> Package | None:
        """The package, if it is there and intact."""
        home = self.folder / name / str(target)
        try:
            manifest = json.loads((home / MANIFEST).read_text())
            intact = manifest["sha256"] == _sha256(home / PACKAGE) and manifest["target"] == asdict(target)
            return Package(home / PACKAGE, dict(manifest["counts"])) if intact else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def add(self, name: str, target: Target, build: Callable[[Path], dict[str, int]]) -> Package:
        """Have `build` write a package and return its counts. Other processes see all of it or none."""
        home = self.folder / name / str(target)
        home.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=home.parent, prefix=".building-"))
        try:
            counts = build(draft / PACKAGE)
            manifest = {"target": asdict(target), "sha256": _sha256(draft / PACKAGE), "counts": counts}
            (draft / MANIFEST).write_text(json.dumps(manifest, indent=1))
            if self.find(name, target) is None:
                shutil.rmtree(home, ignore_errors=True)
                draft.rename(home)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return Package(home / PACKAGE, counts)


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
