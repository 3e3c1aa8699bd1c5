"""AOTI packages on disk: `<folder>/<block>[.<variant>]-<signature>/<target>/{package.pt2,manifest.json}`."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

PACKAGE, MANIFEST = "package.pt2", "manifest.json"
DRAFT = ".building-"
REPOSITORY = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S*))?")
"""`owner/repo`, with or without `@revision`."""

_UNREADABLE = (OSError, ValueError, KeyError, TypeError)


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

    def differences(self, wanted: Target) -> list[str]:
        labels = {"architecture": "architecture", "torch": "torch", "code": "code version"}
        pairs = ((label, getattr(self, key), getattr(wanted, key)) for key, label in labels.items())
        return [f"{label} {built} (this is {needed})" for label, built, needed in pairs if built != needed]


@dataclass(frozen=True)
class Package:
    path: Path
    counts: dict[str, int]
    """The optimisations that were traced into it."""


class Store:
    """A folder of packages: by default `$ZEROSTREAM_PACKAGES`, or else `zerostream/aoti` in the user's cache.

    The folders in `also` are searched after it, and never written to. While `compile` is false, a block that has
    no usable package runs as it is.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        also: Iterable[str | os.PathLike[str]] = (),
        compile: bool = True,
    ) -> None:
        named = os.environ.get("ZEROSTREAM_PACKAGES", "")
        if (repository := REPOSITORY.fullmatch(named)) and repository[2] is not None:
            named = ""  # fetching a repository is the application's job
        self.folder = Path(folder or named or cache_folder()).expanduser()
        self.also = tuple(Path(other).expanduser() for other in also)
        self.compile = compile

    @property
    def folders(self) -> tuple[Path, ...]:
        return (self.folder, *self.also)

    def find(self, name: str, target: Target) -> Package | None:
        """The package, if it is there and intact."""
        return next(filter(None, (_read(home, target) for home in self._homes(name, target))), None)

    def refusal(self, name: str, target: Target) -> str | None:
        """Once `find` has failed: what is wrong with the nearest package of that name, or None if there is none."""
        if any(home.is_dir() for home in self._homes(name, target)):
            return "is corrupt"
        others = (_target_of(home) for folder in self.folders for home in _children(folder / name))
        differences = [other.differences(target) for other in others if other and other != target]
        nearest = min(differences, key=len) if differences else []
        return f"was built for {' and '.join(nearest)}" if nearest else None

    def watch(self, name: str, target: Target) -> Callable[[], bool]:
        """A cheap test of whether looking for this package again could end differently."""
        files = [str(home / file) for home in self._homes(name, target) for file in (PACKAGE, MANIFEST)]

        def state() -> list[object]:
            return [self.compile, *map(_stamp, files)]

        before = state()
        return lambda: state() != before

    def add(self, name: str, target: Target, build: Callable[[Path], dict[str, int]]) -> Package:
        """Have `build` write a package and return its counts. Other processes see all of it or none."""
        home = self.folder / name / str(target)
        home.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=home.parent, prefix=DRAFT))
        try:
            counts = build(draft / PACKAGE)
            manifest = {"target": asdict(target), "sha256": _sha256(draft / PACKAGE), "counts": counts}
            (draft / MANIFEST).write_text(json.dumps(manifest, indent=1))
            draft.chmod(0o755)  # an image is often built by one user and run by another
            return _install(draft, home, target) or Package(home / PACKAGE, counts)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def packages(self) -> dict[str, Package]:
        """Every intact package, whatever it was built for, under its `<name>/<target>`."""
        found: dict[str, Package] = {}
        for home in (home for folder in self.folders for block in _children(folder) for home in _children(block)):
            if (target := _target_of(home)) and home.name == str(target) and (package := _read(home, target)):
                found.setdefault(f"{home.parent.name}/{home.name}", package)
        return found

    def _homes(self, name: str, target: Target) -> list[Path]:
        return [folder / name / str(target) for folder in self.folders]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zerostream" / "aoti"


def _install(draft: Path, home: Path, target: Target) -> Package | None:
    """Make `draft` the home, or return the package of a process that got there first. Only a rename decides."""
    while True:
        try:
            draft.rename(home)
            return None
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        if rival := _read(home, target):
            return rival
        with tempfile.TemporaryDirectory(dir=home.parent, prefix=DRAFT) as bin, suppress(FileNotFoundError):
            home.rename(Path(bin) / "corrupt")


def _children(folder: Path) -> list[Path]:
    return sorted(folder.glob("[!.]*"))


def _target_of(home: Path) -> Target | None:
    try:
        return Target(**json.loads((home / MANIFEST).read_bytes())["target"])
    except _UNREADABLE:
        return None


def _read(home: Path, target: Target) -> Package | None:
    try:
        manifest = json.loads((home / MANIFEST).read_bytes())
        intact = manifest["target"] == asdict(target) and manifest["sha256"] == _sha256(home / PACKAGE)
        return Package(home / PACKAGE, dict(manifest["counts"])) if intact else None
    except _UNREADABLE:
        return None


def _stamp(file: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
