"""The folder beside an output that keeps each line's sound, so that a run can be carried on, retaken or edited."""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from zerostream.core.errors import RequestError
from zerostream.core.outputs import alone, write_file, writing
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.config import FRAME_SAMPLES
from zerostream.workloads.speech.narration_request import NarrationRequest, digest

FRAME_BYTES = 2 * FRAME_SAMPLES
_TAKE = re.compile(r"\.?[0-9a-f]{20}\.pcm(\.part|\.lock)?")
_SUM = re.compile(r"([0-9a-f]{20}) (\d+ [0-9a-f]{8})\n")
_NAMED_FIELDS = {
    "SpeechRequest": "seed max_steps fixed_length seed_given path model direction segments language voice transcript "
    "sampling predictor_sampling segment_frames open_text chunk_frames",
    "Sampling": "temperature top_k top_p repetition_penalty",
}
"""The fields that format 1 of a take's name spells out. `seed_given` is no longer one, and was always true."""


class _Spelled:
    """A request as a take's name digests it. A newer field counts only when it is set, so older takes are found."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        value, kind = self.value, type(self.value).__name__
        if kind not in _NAMED_FIELDS or not is_dataclass(value):
            return repr(value)
        names = _NAMED_FIELDS[kind].split()
        names += [each.name for each in fields(value) if getattr(value, each.name) != each.default]
        spelled = (f"{name}={_Spelled(getattr(value, name, True))!r}" for name in dict.fromkeys(names))
        return f"{kind}({', '.join(spelled)})"


class Takes:
    """A take's file is named after all that decides its sound, so one that is there whole is right.

    `checksums` has a line for each, with its length and CRC-32. `reading.json` has the rest: the seed, how often each
    line was retaken, and a retake that has yet to finish.
    """

    def __init__(self, folder: Path, request: NarrationRequest, settings: object) -> None:
        self.folder, self.request = folder, request
        voices = {name: _voice(request, name) for name in request.voices}
        lead = None if request.anchor is None else digest(_Spelled(request.take(request.anchor, original=True)))
        self._pieces: list[bytes] = []
        self._files, self._sums = [], folder / "checksums"
        self.frames: dict[int, int] = {}
        """Of each line that `kept` found or `keep` has saved."""
        self.damaged: list[int] = []
        for index, line in enumerate(request.script.lines):
            take, follows = request.take(index), lead if line.speaker is None else None
            parts = (take.segments, take.seed, take.max_steps, take.chunk_frames, take.path)
            self._files.append(folder / f"{digest(settings, voices[line.speaker], follows, parts)}.pcm")

    @classmethod
    @contextmanager
    def open(
        cls, out: Path, request: NarrationRequest, settings: object, seeded: bool, retake: Sequence[int] = ()
    ) -> Iterator[Takes]:
        """`settings` are whatever else changes the sound. Unless the request is `seeded`, an earlier seed is kept.

        If the block ends well, takes that the script no longer has are deleted. Chapters left out keep theirs.
        """
        folder = out.with_name(f"{out.name}.takes")
        record = folder / "reading.json"
        if retake and not (seeded or record.exists()):
            raise RequestError(f"There is nothing to retake in {folder}: give the --seed that made the recording.")
        with writing(folder):
            folder.mkdir(exist_ok=True)
            with alone(folder / "lock", out):
                seed, retakes, unfinished = _read(record) if record.exists() else (request.seed, {}, [])
                if seeded and seed != request.seed:
                    seed, retakes, unfinished = request.seed, {}, []
                names = sorted({request.names[number - 1] for number in retake})
                if names != unfinished:  # or this is the same command, carrying on
                    retakes |= {name: retakes.get(name, 0) + 1 for name in names}
                write_file(record, json.dumps({"seed": seed, "retakes": retakes, "unfinished": names}))
                takes = cls(folder, replace(request, seed=seed, retakes=retakes), settings)
                yield takes
                for file in set(folder.iterdir()) - set(takes._files):
                    if _TAKE.fullmatch(file.name):
                        file.unlink()
                write_file(record, json.dumps({"seed": seed, "retakes": retakes, "unfinished": []}))

    def kept(self) -> dict[int, int]:
        """The frames of each line that is to be said, and is there whole. Those that are not whole are `damaged`."""
        entries = self._sums.read_text("ascii", "replace") if self._sums.exists() else ""
        sums = dict(_SUM.findall(entries))
        for index in self.request.script.said:
            if (file := self._files[index]).exists():
                sound = file.read_bytes()
                if not (sums[file.stem] == _sum(sound) if file.stem in sums else _seems_whole(sound)):
                    self.damaged.append(index)
                    continue
                if file.stem not in sums:
                    self._record(index, sound)
                self.frames[index] = len(sound) // FRAME_BYTES
        return dict(self.frames)

    def keep(self, chunk: AudioChunk) -> None:
        """A line is written when the chunk of no steps that ends it comes."""
        self._pieces.append(chunk.pcm())
        if not chunk.steps:
            index, sound = chunk.segment - 1, b"".join(self._pieces)
            self._record(index, sound)
            write_file(self._files[index], sound)
            self.frames[index] = len(sound) // FRAME_BYTES
            self._pieces.clear()

    def read(self, index: int) -> bytes:
        return self._files[index].read_bytes()

    def _record(self, index: int, sound: bytes) -> None:
        with self._sums.open("a", encoding="ascii") as sums:
            sums.write(f"{self._files[index].stem} {_sum(sound)}\n")


def _sum(sound: bytes) -> str:
    return f"{len(sound)} {zlib.crc32(sound):08x}"


def _seems_whole(sound: bytes) -> bool:
    """For a take with no checksum. A model's silence is hardly ever exact, and a take that is made again is no loss."""
    return bool(sound) and not len(sound) % FRAME_BYTES and bytes(FRAME_BYTES) not in sound


def _voice(request: NarrationRequest, name: str | None) -> str:
    asked, voice = request.voices[name], request.voices[name].voice
    arrays = [array.tobytes() for array in (voice.embedding, voice.codes) if array is not None] if voice else []
    # A folder's weights can change under the same name.
    weights = sorted(Path(asked.model).expanduser().glob("*.safetensors"))
    versions = [(file.stat().st_size, file.stat().st_mtime_ns) for file in weights]
    return digest(_Spelled(replace(asked, seed=0, max_steps=0, segments=(), voice=None)), arrays, versions)


def _read(record: Path) -> tuple[int, dict[str, int], list[str]]:
    try:
        content = json.loads(record.read_bytes())
        retakes = {name: int(count) for name, count in content["retakes"].items()}
        return int(content["seed"]), retakes, list(content["unfinished"])
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise RequestError(f"{record} is damaged: delete it, and give the --seed that made the recording.") from error
