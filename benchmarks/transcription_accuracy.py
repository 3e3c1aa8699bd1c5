"""Our words and their times beside faster-whisper's, on the CPU, with the same trained weights and a known recording.

    apt install pocketsphinx-testdata && pip install faster-whisper piper-tts pocketsphinx
    python -m benchmarks.transcription_accuracy [--model openai/whisper-base]

The recording, the converted model and faster-whisper's words are kept in --folder for the next run.
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Sequence
from datetime import date
from difflib import SequenceMatcher
from importlib.metadata import version
from pathlib import Path
from typing import Any

import zerostream
from benchmarks import programme
from zerostream.workloads.transcription import Transcription, loader

RESULTS = Path(__file__).parent / "results" / "transcription_accuracy.json"
NEAR = 0.3
"""Seconds. A word starts well if it is this near its place, and is stray if all of it is further from any true word."""
MODES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "batched": {},
    "greedy with no earlier text": {"beam_size": 1, "condition_on_previous_text": False},
}
"""faster-whisper's. The first two search five beams, and the first also reads its own earlier text."""
Words = Sequence[tuple[str, float, float]]


def theirs(whisper: Transcription, recording: Path, mode: str) -> Words:
    """With its detection and its word times turned on."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    assert whisper.source
    if not (converted := recording.with_name(Path(whisper.model).name)).exists():
        folder = whisper.source.fetch([*loader.SMALL_FILES, *loader.WEIGHT_FILES])
        TransformersConverter(str(folder), copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(
            str(converted)
        )
    if not (kept := converted / f"words {mode}.json").exists():
        model = WhisperModel(str(converted), "cpu", compute_type="float32")
        engine = BatchedInferencePipeline(model) if mode == "batched" else model
        segments, _ = engine.transcribe(str(recording), vad_filter=True, word_timestamps=True, **MODES[mode])
        kept.write_text(json.dumps([(word.word, word.start, word.end) for each in segments for word in each.words]))
    return json.loads(kept.read_text())


def starts(words: Words, others: Words) -> dict[int, float]:
    """For each of `words` that `others` also have in that place, how far apart they start."""
    ours, theirs = ([re.sub(r"\W", "", word.lower()) for word, _, _ in each] for each in (words, others))
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return {a + n: round(abs(words[a + n][1] - others[b + n][1]), 2) for a, b, size in blocks for n in range(size)}


def judged(whisper: Transcription, words: Words, truth: Words) -> dict[str, Any]:
    said, apart = " ".join(word for word, _, _ in truth), starts(words, truth)
    stray = [not any(start < high + NEAR and end > low - NEAR for _, low, high in truth) for _, start, end in words]
    return {
        "word_error_rate": whisper.error_rate(said, "".join(word for word, _, _ in words), "en"),
        "stray_words": sum(stray),
        "starts_near_truth": sum(each <= NEAR for each in apart.values()) / len(apart),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache" / "zerostream" / "accuracy")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if not (recording := args.folder / "programme.wav").with_suffix(".json").exists():
        programme.build(recording)
    truth = json.loads(recording.with_suffix(".json").read_text())

    model: Any = zerostream.load("transcription", args.model, dtype="float32")
    whisper, peer = model.workload, f"faster-whisper {version('faster-whisper')}"
    found = {f"{peer}, {mode}": theirs(whisper, recording, mode) for mode in MODES}
    stream = model.stream(recording, word_times=True, seed=0)
    ours = [(word.text, word.start, word.end) for chunk in stream if chunk.segment for word in chunk.segment.words]
    recording.with_name(f"{Path(args.model).name}.json").write_text(json.dumps(ours))
    rows = [{"engine": name, **judged(whisper, words, truth)} for name, words in {**found, "zerostream": ours}.items()]
    near = {
        at
        for others in (truth, found[f"{peer}, defaults"])
        for at, apart in starts(ours, others).items()
        if apart <= NEAR
    }
    about = {
        "model": args.model,
        "device": stream.receipt.device,
        "date": date.today().isoformat(),
        "words": len(truth),
    }
    about |= {"seconds": stream.receipt.details["audio_seconds"], "starts_near_either": len(near) / len(ours)}
    args.out.write_text(written := json.dumps({**about, "rows": rows}, indent=1) + "\n")
    print(written)


if __name__ == "__main__":
    main()
