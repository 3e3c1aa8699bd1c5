"""The folder beside an output that keeps each line's sound, so that a run can be carried on, retaken or edited."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from zerostream.core.errors import RequestError
from zerostream.core.outputs import alone, write_file, writing
from zerostream.media.audio_files import Span, audio_file
from zerostream.pipelines.narration.mixing import Mixer, chapters, from_pcm
from zerostream.workloads.speech.audio import AudioChunk
from zerostream.workloads.speech.config import CODEBOOKS, FRAME_SAMPLES
from zerostream.workloads.speech.narration_request import NarrationRequest, digest

FRAME_BYTES = 2 * FRAME_SAMPLES
_TAKE = re.compile(r"\.?[0-9a-f]{20}\.pcm(\.part|\.lock)?")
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
    """A take's file is named after all that decides its sound, so one that is there is right, and none is ever changed.

    `reading.json` has the rest: the seed, how often each line was retaken, and a retake that has yet to finish.
    """

    def __init__(self, folder: Path, request: NarrationRequest, settings: object) -> None:
        self.folder, self.request = folder, request
        voices = {name: _voice(request, name) for name in request.voices}
        lead = None if request.anchor is None else digest(_Spelled(request.take(request.anchor, original=True)))
        self._pieces: list[bytes] = []
        self._files = []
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

        If the block ends well, takes that the script no longer has are deleted.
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
        """The frames of each line that is there."""
        sizes = ((index, file.stat().st_size) for index, file in enumerate(self._files) if file.exists())
        return {index: size // FRAME_BYTES for index, size in sizes if size and not size % FRAME_BYTES}

    def keep(self, chunk: AudioChunk) -> None:
        """A line is written when the chunk of no steps that ends it comes."""
        self._pieces.append(chunk.pcm())
        if not chunk.steps:
            write_file(self._files[chunk.segment - 1], b"".join(self._pieces))
            self._pieces.clear()

    def write(self, out: Path, spans: Sequence[Span], progress: Callable[[], object] = lambda: None) -> None:
        """Put the takes together, at the times of the `timeline`. `progress` is called after each."""
        script, mixer = self.request.script, Mixer(self.request.script, self.request.limit)
        with audio_file(out, script.title or out.stem, script.author, chapters(script, spans), spans[-1].end) as add:
            for number, file in enumerate(self._files[: len(spans)], 1):
                samples, codes = from_pcm(file.read_bytes()), np.empty((0, CODEBOOKS), np.int64)
                for chunk in mixer.add(AudioChunk(len(samples) // FRAME_SAMPLES, samples, codes, segment=number), True):
                    add(chunk.pcm())
                progress()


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
