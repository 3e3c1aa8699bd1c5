"""whisper-tiny with its trained weights, on real speech, against transformers."""

import random
import re
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from optim import Options
from tests.helpers import NONE, ROOT, fixed, run
from tests.workloads.speech.recordings import AUSTEN, AUSTEN_WORDS, save
from tests.workloads.text.folders import edit
from zerostream.compare import Compare
from zerostream.core.errors import CheckpointError, RequestError
from zerostream.media.recordings import read_recording
from zerostream.serving.service import Service
from zerostream.workloads.transcription import Transcription
from zerostream.workloads.transcription.parameters import TranscriptionParameters

RATE = 16_000
PLAIN = {"vad": False, "retries": False}
DASHWOOD = ROOT / "examples" / "austen.wav"
DASHWOOD_WORDS = (
    "And Mr. John Dashwood had then leisure to consider how much there might be prudently in his power to do for them."
)


@pytest.fixture(scope="module")
def folder(whisper_tiny):
    return whisper_tiny.source.fetch(["model.safetensors"])


@pytest.fixture(scope="module")
def generate(folder):
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)

    def segments(samples, prompt=None, **settings):
        long = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        inputs = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **long)
        ids = prompt and processor.get_prompt_ids(prompt, return_tensors="pt")
        made = model.generate(**inputs, return_timestamps=True, return_segments=True, prompt_ids=ids, **settings)
        decode = processor.tokenizer.backend_tokenizer.decode
        end = model.config.eos_token_id
        return [
            (round(float(each["end"]), 2), decode([token for token in each["tokens"].tolist() if token < end]))
            for each in made["segments"][0]
        ]

    return segments


def ends_and_texts(result):
    return [(chunk.segment.end, chunk.segment.text) for chunk in result.chunks if chunk.segment]


@pytest.mark.parametrize(
    ("use", "settings"),
    [("none", {}), ("fusion", {"language": "english", "prompt": "Mister Jon Dashwoode"})],
)
def test_a_clip_gives_transformers_words(whisper_tiny, tiny_runner, generate, use, settings):
    result = run(tiny_runner, whisper_tiny.request(DASHWOOD, **PLAIN, **settings), Options.parse(use))
    expected = "".join(text for _, text in generate(read_recording(DASHWOOD, RATE, 30), **settings)).lstrip()
    assert result.receipt.details["text"] == whisper_tiny.join(result.chunks) == expected
    assert result.receipt.details["language"] == settings.get("language", "en")[:2]
    assert (result.receipt.engaged, result.receipt.weights) == (Options.parse(use).names, "trained")


@pytest.mark.parametrize("minutes", [0.55, pytest.param(4, marks=pytest.mark.slow)])
def test_no_words_are_lost_or_repeated_at_the_edges_of_windows(whisper_tiny, tiny_runner, generate, minutes):
    clips = [(read_recording(AUSTEN, RATE, 30), AUSTEN_WORDS), (read_recording(DASHWOOD, RATE, 30), DASHWOOD_WORDS)]
    draw, parts, said = random.Random(1), [], []
    while sum(map(len, parts)) < minutes * 60 * RATE:
        clip, words = clips[len(said) % 2]
        parts += [clip, np.zeros(int(draw.choice([0.3, 0.7, 1.5, 4, 12]) * RATE), np.float32)]
        said.append(words)
    samples = np.concatenate(parts[:-1])
    edges = np.cumsum([len(part) for part in parts]).searchsorted(np.arange(30 * RATE, len(samples), 30 * RATE))
    assert any(edges % 2 == 0), "cutting every 30 s should split some speech"

    request = whisper_tiny.check(TranscriptionParameters(reference_text=" ".join(said), **PLAIN), samples)
    result = run(tiny_runner, request, Options(fusion=True))
    expected = [(min(end, len(samples) // 160 / 100), text) for end, text in generate(samples)]
    assert ends_and_texts(result) == expected
    details = result.receipt.details
    assert details["word_error_rate"] < 0.15


def test_silence_is_not_put_into_words(whisper_tiny, tiny_runner):
    hiss = np.random.default_rng(0).normal(0, 1e-4, 65 * RATE).astype(np.float32)
    receipt = run(tiny_runner, whisper_tiny.check(TranscriptionParameters(vad=False), hiss)).receipt
    assert (receipt.details["text"], receipt.stop_reason) == ("", "end_of_recording")
    late = np.concatenate([hiss[: 60 * RATE], read_recording(AUSTEN, RATE, 30)])
    (first, *_) = run(tiny_runner, whisper_tiny.request((late, RATE), vad=False)).receipt.details["segments"]
    assert first["start"] >= 60
    assert first["text"].lower().startswith(" unless to be")


def test_word_times_are_those_of_transformers(whisper_tiny, tiny_runner, folder):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, attn_implementation="eager")
    samples, vocabulary = read_recording(DASHWOOD, RATE, 30), whisper_tiny.vocabulary
    inputs = transformers.WhisperFeatureExtractor()(
        samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True
    )
    made = model.generate(**inputs, language="en", return_timestamps=True, return_token_timestamps=True)
    tokens, ends = made["sequences"][0].tolist(), made["token_timestamps"][0].tolist()
    expected = [ends[at - 1] for at, token in enumerate(tokens) if vocabulary.decode([token]).startswith(" ")]
    chunks = run(tiny_runner, whisper_tiny.request(DASHWOOD, "en", word_times=True, **PLAIN)).chunks
    assert [word.start for each in chunks if each.segment for word in each.segment.words] == pytest.approx(
        expected, abs=0.021
    )
    assert len(expected) == 22


def test_whisper_hears_only_speech_and_its_times_are_the_recordings(whisper_tiny, tiny_runner):
    noise = np.random.default_rng(0).normal(0, 0.03, 32 * RATE).astype(np.float32)
    nothing = run(tiny_runner, whisper_tiny.request((noise, RATE))).receipt
    assert (nothing.details["text"], nothing.steps, "No speech" in nothing.notes[0]) == ("", 0, True)

    sound = np.concatenate([noise, read_recording(AUSTEN, RATE, 30), noise, read_recording(DASHWOOD, RATE, 30), noise])
    said = f"{AUSTEN_WORDS} {DASHWOOD_WORDS}"
    result = run(tiny_runner, whisper_tiny.request((sound, RATE), format="srt", reference_text=said, path="batched"))
    details = result.receipt.details
    assert (details["language"], details["windows"], details["word_error_rate"] < 0.15) == ("en", 1, True)
    starts = [word["start"] for segment in details["segments"] for word in segment["words"]]
    assert all(32 < start < 37.3 or 69.3 < start < 76.4 for start in starts)
    cues = re.findall(r"(\d+)\n00:(\d+:\d+),.*\n(\w+)", whisper_tiny.join(result.chunks))
    assert [int(number) for number, _, _ in cues] == list(range(1, len(cues) + 1))
    assert {("00:32", "unless"), ("01:09", "and")} <= {(time, word.lower()) for _, time, word in cues}


def test_the_error_rate_is_a_true_one_or_withheld(whisper_tiny, tiny_runner):
    request = whisper_tiny.request(AUSTEN, reference_text=AUSTEN_WORDS)
    result, score = run(tiny_runner, request), tiny_runner.engine.score
    rate = result.receipt.details["word_error_rate"]
    assert score(request, result.chunks).value == rate < 0.3
    assert score(replace(request, reference_text=DASHWOOD_WORDS), result.chunks).value > 0.8
    assert "not given" in score(replace(request, reference_text=None), result.chunks).note
    assert "cut" in score(request, run(tiny_runner, replace(request, max_steps=5)).chunks).note


@pytest.mark.slow
@pytest.mark.early
def test_a_comparison_scores_both_arms_when_it_has_the_true_words(whisper_tiny, tiny_runner):
    request = replace(whisper_tiny.request(DASHWOOD, "en", reference_text=DASHWOOD_WORDS), max_steps=48)
    whisper_tiny.load()
    with closing(Service({"transcription": whisper_tiny})) as service:
        *_, report = service.start(Compare("transcription", request, NONE, Options(fusion=True), budget=50))
    assert [score.value for score in report.scores] == [0, 0]
    assert report.fidelity.kl < 1e-6


def test_eight_bit_weights_stay_close(whisper_tiny, tiny_runner):
    request, engine = fixed(whisper_tiny.request(DASHWOOD), 24), tiny_runner.engine
    baseline = engine.trace(request, NONE)
    for use in ("fp8,fusion", "int8,fusion"):
        assert 0 < engine.fidelity(baseline, engine.trace(request, Options.parse(use), baseline)).kl < 0.02


def test_a_file_as_a_phone_saves_it_gives_the_same_words(whisper_tiny, tiny_runner, tmp_path):
    saved = save(tmp_path / "note ü.webm", read_recording(AUSTEN, 24_000, 30), "libopus", 48_000, "stereo")
    assert "rather selfish" in run(tiny_runner, whisper_tiny.request(saved)).receipt.details["text"]


def test_control_tokens_in_a_prompt_are_text(whisper_tiny):
    hostile = "é<|endoftext|><|fr|><|0.00|>"
    tokens, vocabulary = whisper_tiny.request(AUSTEN, prompt=hostile).prompt, whisper_tiny.vocabulary
    assert max(tokens) < vocabulary.end
    assert vocabulary.decode(tokens) == f" {hostile}"


@pytest.mark.parametrize("name", ["de", "German", "de-AT", " DE "])
def test_a_language_goes_by_its_name_or_its_code(whisper_tiny, name):
    assert whisper_tiny.vocabulary.language(name) == "de"


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "whisper", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(
    "change", [{"language": "german"}, {"language": "<|de|>"}, {"forced_decoder_ids": [[1, 50261]]}]
)
def test_a_fine_tunes_language_is_the_default(copy, change):
    edit(copy / "generation_config.json", **change)
    assert Transcription(str(copy)).request(AUSTEN).language == "de"


def test_translation_is_asked_for_by_its_token_and_refused_for_a_pruned_decoder(whisper_tiny, copy):
    assert whisper_tiny.vocabulary.opening("fr", (), "translate") == [50258, 50265, 50358]
    edit(copy / "config.json", encoder_layers=32, num_hidden_layers=32)
    with pytest.raises(RequestError, match="not trained to translate"):
        Transcription(str(copy)).request(AUSTEN, task="translate")


def test_a_model_for_english_alone_is_told_no_language(copy):
    edit(copy / "generation_config.json", is_multilingual=False)
    english = Transcription(str(copy))
    assert english.vocabulary.opening(english.request(AUSTEN).language, ()) == [50258]
    with pytest.raises(RequestError, match="use auto, en"):
        english.request(AUSTEN, "fr")


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("generation_config.json", {"num_beams": 5}, "num_beams"),
        ("config.json", {"activation_function": "relu"}, "'relu'"),
        ("config.json", {"vocab_size": 51866}, "not the tokenizer"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(copy, file, change, named):
    edit(copy / file, **change)
    with pytest.raises(CheckpointError, match=named):
        Transcription(str(copy))
