import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from optim import Sampling
from tests.helpers import published, run, runner_for
from tests.workloads.text.folders import edit
from zerostream.core.errors import CheckpointError
from zerostream.workloads.speech import Speech, loader
from zerostream.workloads.speech.cloning import code_encoder
from zerostream.workloads.speech.cloning.speaker_encoder import SpeakerEncoder
from zerostream.workloads.speech.codec.model import UNUSED_TENSORS, Codec
from zerostream.workloads.speech.config import SEEDED
from zerostream.workloads.speech.model import SpeechNetwork
from zerostream.workloads.speech.router import stand_in


@pytest.fixture
def folder(tiny_checkpoints, tmp_path):
    return shutil.copytree(tiny_checkpoints["0b6"], tmp_path / "my model")


def refusal(folder):
    with pytest.raises(CheckpointError) as caught:
        Speech(str(folder)).load()
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("model", loader.REVISIONS)
def test_the_published_layout_and_its_seeded_stand_in_are_ours(model):
    folder, seeded = published(model.removeprefix("Qwen/")), SEEDED[stand_in(model)]
    config, codec = loader.read_config(folder), folder / "speech_tokenizer"
    for field in ("codec", "code_encoder", "ids", "speakers", "languages", "dialects", "takes_instructions", "mode"):
        assert getattr(config, field) == getattr(seeded, field)
    with torch.device("meta"):
        modules = [(SpeechNetwork(each), folder, r"speaker_encoder\..*") for each in (config, seeded)]
        modules.append((Codec(config.codec), codec, UNUSED_TENSORS))
        modules.append((code_encoder.CodeEncoder(config.code_encoder), codec, code_encoder.UNUSED_TENSORS))
        if config.mode == "base":
            modules += [(SpeakerEncoder(each.speaker_encoder), folder, r"talker\..*") for each in (config, seeded)]
    for module, home, unused in modules:
        header = json.loads((home / "model.safetensors.header.json").read_text())
        shapes = {name: tuple(entry["shape"]) for name, entry in header.items() if "shape" in entry}
        ours = {name: shape for sources in module.checkpoint_layout().values() for name, shape in sources.items()}
        assert ours == {name: shape for name, shape in shapes.items() if not re.fullmatch(unused, name)}


@pytest.mark.parametrize("file", ["model.safetensors", "speech_tokenizer/model.safetensors"])
@pytest.mark.parametrize("kept", [0, 100, -1000])
def test_a_truncated_file_is_named(folder, file, kept):
    (folder / file).write_bytes((folder / file).read_bytes()[:kept])
    assert f"{folder / file} is truncated" in refusal(folder)


@pytest.mark.parametrize("file", ["config.json", "vocab.json", "model.safetensors", "speech_tokenizer/config.json"])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    assert file in refusal(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("talker.codec_head.weight"), "lacks tensor talker.codec_head.weight"),
        (lambda tensors: tensors.update(stowaway=torch.ones(1)), "unexpected tensor stowaway"),
        (lambda tensors: tensors.update({"talker.model.norm.weight": torch.ones(5)}), "has shape [5], not [32]"),
    ],
)
def test_loading_is_strict(folder, damage, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    damage(tensors)
    save_file(tensors, folder / "model.safetensors")
    assert message in refusal(folder)


def test_another_architecture_is_named(folder):
    (folder / "config.json").write_text('{"model_type": "whisper"}')
    assert "'whisper'" in refusal(folder)


def test_files_saved_on_windows_load_alike(folder):
    before = Speech(str(folder)).config
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert Speech(str(folder)).config == before


@pytest.mark.parametrize(
    ("settings", "talker", "predictor"),
    [
        ({}, Sampling(0.9, 50, 1, 1.05), Sampling(0.9, 50)),
        ({"temperature": 0.5, "repetition_penalty": 1.2}, Sampling(0.5, 50, 1, 1.2), Sampling(0.9, 50)),
        ({"do_sample": False, "subtalker_top_k": 7}, Sampling(0, 50, 1, 1.05), Sampling(0.9, 7)),
        ({"subtalker_dosample": False, "subtalker_top_p": 0.5}, Sampling(0.9, 50, 1, 1.05), Sampling(0, 50, 0.5)),
        ({"subtalker_temperature": 0.3, "top_k": 9}, Sampling(0.9, 9, 1, 1.05), Sampling(0.3, 50)),
    ],
)
def test_the_talker_and_the_predictor_each_get_their_own_settings(folder, settings, talker, predictor):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    config = loader.read_config(folder)
    assert (config.sampling, config.predictor_sampling) == (talker, predictor)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("generation_config.json", {"subtalker_top_p": "high"}, "top_p must be a number"),
        ("generation_config.json", {"max_new_tokens": 0}, "max_new_tokens"),
        ("config.json", {"talker_config": None}, "config.json cannot be used"),
        ("speech_tokenizer/config.json", {"decoder_config": {}}, "speech_tokenizer/config.json lacks the field"),
    ],
)
def test_a_bad_setting_is_named(folder, file, change, message):
    edit(folder / file, **change)
    assert message in refusal(folder)


def test_the_predictors_settings_reach_the_predictor_alone(folder):
    def codes(**settings):
        (folder / "generation_config.json").write_text(json.dumps({"do_sample": False, **settings}))
        speech = Speech(str(folder))
        return [run(runner_for(speech), speech.request("Hi.", seed=seed, max_frames=1)).codes[0] for seed in (1, 2)]

    greedy, sampled = codes(subtalker_dosample=False), codes()
    assert (greedy[0] == greedy[1]).all()
    assert sampled[0][0] == sampled[1][0] == greedy[0][0]
    assert (sampled[0][1:] != sampled[1][1:]).any()


def test_its_frame_limit_caps_each_segment(folder):
    edit(folder / "generation_config.json", max_new_tokens=7)
    assert Speech(str(folder)).request("Hello there.").cap == 7


def test_a_fine_tunes_speakers_can_be_chosen_whatever_their_names(folder):
    talker = json.loads((folder / "config.json").read_text())["talker_config"]
    speakers = {"my voice": 3000, "my_voice": 3001, "Dr. Zoë  Weiß": 3002, "narrator-2": 3003}
    edit(folder / "config.json", talker_config={**talker, "spk_id": speakers, "spk_is_dialect": None})
    speech = Speech(str(folder))
    for name, row in {**speakers, "My Voice": 3000, "dr._zoe\u0308 weiss ": 3002}.items():
        assert speech.request("Hi.", name).direction.speaker == row
    assert speech.request("Hi.").direction.speaker in speakers.values()
    edit(folder / "config.json", talker_config={**talker, "spk_id": {"me": 9000}})
    assert "'me' is 9000" in refusal(folder)


def test_weights_are_seeded_if_their_metadata_says_so(folder):
    assert Speech(str(folder)).networks.weights == "trained"
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", metadata={"weights": "seeded"})
    assert Speech(str(folder)).networks.weights == "seeded"


def test_the_default_is_fetched_at_its_pinned_revision(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: asked.append(revision) or folder
    )
    Speech().load()
    assert set(asked) == {"85e237c12c027371202489a0ec509ded67b5e4b5"}
