"""Our words and their times beside faster-whisper's, on the CPU, with the same trained weights and a known recording.

    apt install pocketsphinx-testdata && pip install faster-whisper piper-tts pocketsphinx
    python -m benchmarks.transcription_accuracy [--model openai/whisper-base]

The recordings, the converted model and faster-whisper's words are kept in --folder for the next run.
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

import jiwer
import numpy as np

import zerostream
from benchmarks import programme
from zerostream.workloads.transcription import Transcription, loader
from zerostream.workloads.transcription.error_rate import scored_words

RESULTS = Path(__file__).parent / "results" / "transcription_accuracy.json"
NEAR = 0.3
"""Seconds. A word starts well if it is this near its place, and is stray if all of it is further from any true word."""
MODES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "batched": {},
    "greedy with no earlier text": {"beam_size": 1, "condition_on_previous_text": False},
}
"""faster-whisper's. The first two search five beams, and the first also reads its own earlier text."""
BLOCK, RESAMPLES = 50, 10_000
"""Errors come in runs, so the bootstrap draws blocks of so many true words, which is about a window's."""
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


def errors(whisper: Transcription, words: Words, truth: Words) -> np.ndarray:
    """How many fall on each true word. One that is put in counts against the next."""
    said, heard = " ".join(word for word, _, _ in truth), "".join(word for word, _, _ in words)
    aligned = jiwer.process_words(scored_words(said, whisper.spellings), scored_words(heard, whisper.spellings))
    counts = np.zeros(len(aligned.references[0]))
    for each in aligned.alignments[0]:
        if each.type == "insert":
            counts[min(each.ref_start_idx, len(counts) - 1)] += each.hyp_end_idx - each.hyp_start_idx
        elif each.type != "equal":
            counts[each.ref_start_idx : each.ref_end_idx] += 1
    return counts


def interval(excess: np.ndarray) -> list[float]:
    """The 95% interval of a difference in word error rate, by a paired bootstrap, from that in `errors`."""
    firsts = np.arange(0, len(excess), BLOCK)
    sums, sizes = np.add.reduceat(excess, firsts), np.diff(firsts, append=len(excess))
    drawn = np.random.default_rng(0).integers(len(firsts), size=(RESAMPLES, len(firsts)))
    return np.quantile(sums[drawn].sum(1) / sizes[drawn].sum(1), [0.025, 0.975]).round(4).tolist()


def judged(whisper: Transcription, words: Words, truth: Words) -> dict[str, Any]:
    said, apart = " ".join(word for word, _, _ in truth), starts(words, truth)
    stray = [not any(start < high + NEAR and end > low - NEAR for _, low, high in truth) for _, start, end in words]
    return {
        "word_error_rate": whisper.error_rate(said, "".join(word for word, _, _ in words), "en"),
        "stray_words": sum(stray),
        "starts_near_truth": sum(each <= NEAR for each in apart.values()) / len(apart),
    }


def measured(model: Any, recording: Path, content: programme.Programme, modes: Sequence[str]) -> dict[str, Any]:
    recording.parent.mkdir(parents=True, exist_ok=True)
    if not recording.with_suffix(".json").exists():
        programme.build(recording, content)
    truth = json.loads(recording.with_suffix(".json").read_text())
    whisper, peer = model.workload, f"faster-whisper {version('faster-whisper')}"
    found = {f"{peer}, {mode}": theirs(whisper, recording, mode) for mode in modes}
    stream = model.stream(recording, word_times=True, seed=0)
    ours = [(word.text, word.start, word.end) for chunk in stream if chunk.segment for word in chunk.segment.words]
    recording.with_name(f"{Path(whisper.model).name}.json").write_text(json.dumps(ours))
    rows = [{"engine": name, **judged(whisper, words, truth)} for name, words in {**found, "zerostream": ours}.items()]
    defaults = found[f"{peer}, defaults"]
    near = {at for others in (truth, defaults) for at, apart in starts(ours, others).items() if apart <= NEAR}
    excess = errors(whisper, ours, truth) - errors(whisper, defaults, truth)
    return {
        "device": stream.receipt.device,
        "words": len(truth),
        "seconds": stream.receipt.details["audio_seconds"],
        "starts_near_either": len(near) / len(ours),
        "excess_over_defaults": excess.mean(),
        "excess_interval": interval(excess),
        "rows": rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache" / "zerostream" / "accuracy")
    parser.add_argument("--brief", action="store_true", help="only its defaults, and no tuning recording")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    model = zerostream.load("transcription", args.model, dtype="float32")
    modes = ["defaults"] if args.brief else list(MODES)
    result: dict[str, Any] = {"model": args.model, "date": date.today().isoformat()}
    result |= measured(model, args.folder / "programme.wav", programme.TEST, modes)
    if not args.brief:
        result |= {"tuning": measured(model, args.folder / "tuning" / "programme.wav", programme.TUNING, modes)}
    args.out.write_text(written := json.dumps(result, indent=1) + "\n")
    print(written)


if __name__ == "__main__":
    main()
