"""The first-run self-test, for a machine that has the published weights."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from optim import Options, Store
from zerostream.core.errors import RequestError, ZerostreamError
from zerostream.core.events import Delivery
from zerostream.serving.jobs import StreamJob
from zerostream.serving.runner import DTYPES, Placement, Runner
from zerostream.workloads.speech import transcription
from zerostream.workloads.speech.config import PRESET
from zerostream.workloads.speech.engine import SpeechEngine
from zerostream.workloads.speech.loader import FAMILY
from zerostream.workloads.speech.workload import Speech

MODEL = f"{FAMILY}1.7B-CustomVoice"
SENTENCE = "The quick brown fox jumps over the lazy dog."
MAX_FRAMES, MAX_ERROR_RATE = 125, 0.25
ARMS = {"all off": Options(), "all on": Options.parse("all")}


@dataclass(frozen=True)
class Known:
    """What the official package computes on MODEL's trained weights, as captured by HaujetZhao/Qwen3-TTS-GGUF."""

    text: str = "今天天气好"
    speaker: str = "vivian"
    width: int = 2048
    rows: int = 14
    speaker_rms: float = 0.3371
    first_code: int = 1995


@dataclass(frozen=True)
class Finding:
    passed: bool | None
    """None if the step does not apply."""
    step: str
    detail: str

    def __str__(self) -> str:
        return f"{ {True: 'pass', False: 'FAIL', None: 'skip'}[self.passed] }  {self.step}: {self.detail}"


def check(speech: Speech, runner: Runner, known: Known = Known()) -> Iterator[Finding]:
    trained = speech.networks.weights == "trained"
    yield Finding(trained, "weights", f"{speech.model} has {speech.weights} weights")
    if speech.config.talker.width == known.width and known.speaker in speech.config.speakers:
        yield from _known_values(speech, runner, known)
    else:
        yield Finding(None, "prefill and first code", f"their values are known only for {MODEL}")
    for name, options in ARMS.items():
        try:
            yield from _speak(speech, runner, name, options)
        except ZerostreamError as error:
            yield Finding(False, f"speech and transcript, {name}", str(error))


def _known_values(speech: Speech, runner: Runner, known: Known) -> Iterator[Finding]:
    engine, request = runner.engine, speech.request(known.text, known.speaker, "chinese", temperature=0)
    assert isinstance(engine, SpeechEngine)
    with torch.no_grad():
        rows, code = engine.rows(request.prompt).float(), int(next(engine.frames(request, Options())).codes[0])
    rms = rows[request.prompt.speaker_row].square().mean().sqrt().item()
    yield Finding(len(rows) == known.rows, "prefill rows", f"{len(rows)}, expected {known.rows}")
    close = abs(rms / known.speaker_rms - 1) < 0.03
    yield Finding(close, "speaker row", f"RMS {rms:.4f}, expected {known.speaker_rms:.4f}")
    yield Finding(code == known.first_code, "first code", f"{code}, expected {known.first_code}")


def _speak(speech: Speech, runner: Runner, name: str, options: Options) -> Iterator[Finding]:
    request = speech.request(SENTENCE, language="english", max_frames=MAX_FRAMES, seed=0)
    with torch.no_grad():
        *events, receipt = StreamJob(speech.name, request, options).run(runner)
    skipped = "".join(f"; skipped {switch}: {why}" for switch, why in receipt.skipped.items())
    detail = f"{receipt.steps} frames, stop: {receipt.stop_reason}{skipped}"
    yield Finding(receipt.stop_reason == "end_token", f"speech, {name}", detail)
    if speech.weights != "trained":
        yield Finding(None, f"transcript, {name}", "random weights make noise and not words")
        return
    samples = np.concatenate([event.chunk.samples for event in events if isinstance(event, Delivery)])  # type: ignore[attr-defined]
    heard = transcription.transcribe(samples, "english")
    rate = transcription.word_error_rate(SENTENCE, heard, "english") or 0.0
    yield Finding(rate <= MAX_ERROR_RATE, f"transcript, {name}", f"“{heard}”, word error rate {rate:.0%}")


def add_command(add: Callable[[str, str], ArgumentParser]) -> None:
    parser = add("check", "test speech on the published weights, and print pass or fail for each step")
    parser.add_argument("--model", default=MODEL, help="a CustomVoice model (default: %(default)s)")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    parser.set_defaults(run=_check)


def _check(args: Namespace) -> int:
    speech = Speech(args.model)
    if speech.config.mode != PRESET:
        raise RequestError("The check speaks with a preset voice: give it a CustomVoice model.")
    failed = False
    for finding in check(speech, Runner(speech, Placement.choose(args.dtype), Store())):
        print(finding, flush=True)
        failed |= finding.passed is False
    return int(failed)
