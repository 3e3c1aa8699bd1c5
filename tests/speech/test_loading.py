import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import published
from zerostream.errors import CheckpointError
from zerostream.speech import Speech, loader
from zerostream.speech.codec import UNUSED_TENSORS, Codec
from zerostream.speech.config import SEEDED
from zerostream.speech.model import SpeechModel


@pytest.fixture
def folder(tiny_checkpoints, tmp_path):
    return shutil.copytree(tiny_checkpoints["0b6"], tmp_path / "my model")


def refusal(folder):
    with pytest.raises(CheckpointError) as caught:
        Speech(str(folder)).load()
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("size", "stand_in"), [("0.6B", "seeded"), ("1.7B", "seeded-1.7b")])
def test_the_published_layout_and_its_seeded_stand_in_are_ours(size, stand_in):
    folder = published(f"Qwen3-TTS-12Hz-{size}-CustomVoice")
    config = loader.read_config(folder)
    for field in ("codec", "ids", "speakers", "languages", "dialects", "takes_instructions"):
        assert getattr(config, field) == getattr(SEEDED[stand_in], field)
    with torch.device("meta"):
        modules = [(SpeechModel(config), folder), (SpeechModel(SEEDED[stand_in]), folder)]
        modules.append((Codec(config.codec), folder / "speech_tokenizer"))
    for module, home in modules:
        header = json.loads((home / "model.safetensors.header.json").read_text())
        shapes = {name: tuple(entry["shape"]) for name, entry in header.items() if "shape" in entry}
        ours = {name: shape for sources in module.checkpoint_layout().values() for name, shape in sources.items()}
        assert ours == {name: shape for name, shape in shapes.items() if not re.fullmatch(UNUSED_TENSORS, name)}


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
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("talker.codec_head.weight"), "lacks tensor talker.codec_head.weight"),
        (lambda tensors: tensors.update(stowaway=torch.ones(1)), "unexpected tensor stowaway"),
        (lambda tensors: tensors.update({"talker.model.norm.weight": torch.ones(5)}), "has shape [5], not [32]"),
    ],
)
def test_loading_is_strict(folder, edit, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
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
