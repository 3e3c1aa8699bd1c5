"""The published checkpoints: SGF+ or SGF, with Wan's text encoder and the two decoders."""

from __future__ import annotations

import html
import pickle
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from zerostream.core.errors import CheckpointError
from zerostream.weights.checkpoints import (
    Layout,
    Weights,
    check_names,
    checked_tensor,
    fill,
    placed,
    read_json,
    renamed,
)
from zerostream.weights.hub import Source
from zerostream.workloads.video.config import FULL, VideoConfig
from zerostream.workloads.video.decoders import Taehv, WanVae
from zerostream.workloads.video.model import Transformer, VideoNetwork
from zerostream.workloads.video.settings import read_config
from zerostream.workloads.video.weights import empty_text_encoder

SGF_PLUS, SGF = "ZihanSu/Self_Gradient_Forcing_Plus", "JunhaoZhuang/Self_Gradient_Forcing"
REVISIONS = {SGF_PLUS: "784c07876a43fb924a2e96095b33a5675282225b", SGF: "ffaf49017e4558fe02319b931f458ea2379bf606"}
MODEL_FILES = ("chunkwise/model.pt", "chunkwise/ar/model.pt", "model.pt")
WAN = Source("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "0fad780a534b6463e45facd96134c9f345acfa5b")
TAEHV, TAEHV_FILE = Source("Kijai/WanVideo_comfy", "main"), "taew2_1.safetensors"

_WRAPPERS = re.compile(r"^model\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.")
_IN_BLOCKS = {
    "qkv": ("self_attn.q", "self_attn.k", "self_attn.v"),
    "q_norm": ("self_attn.norm_q",),
    "k_norm": ("self_attn.norm_k",),
    "out": ("self_attn.o",),
    "cross_norm": ("norm3",),
    "cross_q": ("cross_attn.q",),
    "cross_q_norm": ("cross_attn.norm_q",),
    "cross_out": ("cross_attn.o",),
    "up": ("ffn.0",),
    "down": ("ffn.2",),
}
_IN_TEXT = {"kv": ("cross_attn.k", "cross_attn.v"), "k_norm": ("cross_attn.norm_k",)}


class CheckpointWeights:
    """A folder's own `tokenizer/`, `text_encoder/`, `vae/` and TAEHV file are used in place of the hub's."""

    weights = "trained"

    def __init__(self, model: str) -> None:
        self.source, self.config = Source.parse(model, REVISIONS), FULL
        if self.source.revision is None or self.source.typed:
            # A gate shows only when a file is asked for, and every repository has the second.
            path = self.source.fetch(["config.json", ".gitattributes"]) / "config.json"
            self.config = read_config(path) if path.exists() else FULL

    def tokenise(self, prompt: str) -> list[int]:
        import ftfy

        cleaned = html.unescape(html.unescape(ftfy.fix_text(prompt)))  # as the model's training captions were
        return list(self._tokenizer.encode(" ".join(cleaned.split())).ids)

    def load(self) -> None:
        for part in ("_tokenizer", "_model", "_taehv", "_vae", "_text_encoder"):
            getattr(self, part)

    def model(self, device: torch.device, dtype: torch.dtype) -> VideoNetwork:
        return VideoNetwork(*(placed(weights, device, dtype) for weights in self._model))

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return placed(self._text_encoder, device, dtype)

    def host_text_encoder(self, device: torch.device) -> nn.Module:
        return self._text_encoder

    def decoder(self, name: str, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return placed(self._taehv if name == "taehv" else self._vae, device, dtype)

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        path = self._companion("tokenizer", WAN) / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # it raises nothing narrower
            raise CheckpointError(f"{path} cannot be read: {error}.") from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _model(self) -> list[Transformer]:
        folder = self.source.fetch(MODEL_FILES)
        for name in MODEL_FILES:
            if (folder / name).is_file():
                return weight_sets(read_generator(folder / name), self.config, folder / name)
        raise CheckpointError(f"{self.source.name} has none of {', '.join(MODEL_FILES)}.")

    @cached_property
    def _text_encoder(self) -> nn.Module:
        return load_text_encoder(self._companion("text_encoder", WAN))

    @cached_property
    def _taehv(self) -> Taehv:
        return load_taehv(self._companion(TAEHV_FILE, TAEHV))

    @cached_property
    def _vae(self) -> WanVae:
        from diffusers import AutoencoderKLWan

        folder = self._companion("vae", WAN)
        with torch.device("meta"):
            vae = AutoencoderKLWan.from_config(read_json(folder / "config.json"))
        path = folder / "diffusion_pytorch_model.safetensors"
        return WanVae(fill(vae, (layout := renamed(vae, str)), _strict_reader(_safetensors(path), [layout], path)))

    def _own(self, name: str) -> Path | None:
        path = Path(self.source.name).expanduser() / name
        return path if self.source.revision is None and path.exists() else None

    def _companion(self, name: str, hub: Source) -> Path:
        return self._own(name) or hub.fetch([name, f"{name}/*"]) / name


def read_generator(path: Path) -> dict[str, Tensor]:
    """The tensors of a training checkpoint, under Wan's own names. No code in the pickle runs."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{path} holds more than tensors, so it is not safe to load.") from error
    except (RuntimeError, OSError, EOFError, ValueError) as error:
        raise CheckpointError(f"{path} is truncated or corrupt. Download it again.") from error
    tensors = content.get("generator_ema") if isinstance(content, dict) else None
    if not isinstance(tensors, dict):
        raise CheckpointError(f"{path} has no 'generator_ema', so it is not an SGF or SGF+ checkpoint.")
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}


def weight_sets(tensors: Mapping[str, Tensor], config: VideoConfig, path: Path) -> list[Transformer]:
    """The denoiser and, if the file has any `memory_` tensor, the writer. Both in BF16, as upstream runs them."""
    renames: list[Callable[[str], str]] = [str, _writers_name] if any("memory_" in name for name in tensors) else [str]
    with torch.device("meta"):
        sets = [Transformer(config) for _ in renames]
    layouts = [_layout(transformer, rename) for transformer, rename in zip(sets, renames, strict=True)]
    read = _strict_reader(tensors, layouts, path)
    return [
        fill(empty, layout, lambda *wanted: read(*wanted).bfloat16())
        for empty, layout in zip(sets, layouts, strict=True)
    ]


def load_text_encoder(folder: Path) -> nn.Module:
    """The file has the token embedding as `shared.weight` alone, which some releases of transformers leave unloaded."""
    encoder = empty_text_encoder(read_json(folder / "config.json"))
    layout = renamed(encoder, lambda name: "shared.weight" if name == "embed_tokens.weight" else f"encoder.{name}")
    return Weights(folder).fill(encoder, layout, unused=r"encoder\.embed_tokens\.weight").bfloat16()


def load_taehv(path: Path) -> Taehv:
    with torch.device("meta"):
        taehv = Taehv()
    tensors = {name: tensor for name, tensor in _safetensors(path).items() if not name.startswith("encoder.")}
    for name, empty in taehv.state_dict().items():
        if name.endswith("conv.weight") and name in tensors:  # some files can grow more frames than Wan has
            tensors[name] = tensors[name][-len(empty) :]
    layout = renamed(taehv, str)
    return fill(taehv, layout, _strict_reader(tensors, [layout], path))


def _layout(transformer: Transformer, rename: Callable[[str], str]) -> Layout:
    layout = {}
    for name, empty in transformer.state_dict().items():
        if match := re.fullmatch(r"(layers\.\w+|text_projections)\.(\d+)\.(\w+)\.(\w+)", name):
            group, index, part, kind = match.groups()
            parts = (_IN_TEXT if group == "text_projections" else _IN_BLOCKS)[part]
            sources = [f"blocks.{index}.{source}.{kind}" for source in parts]
        elif name == "modulation":
            sources = [f"blocks.{index}.modulation" for index in range(len(empty))]
        else:
            sources = [name.replace("head.", "head.head.").replace("head_", "head.")]
        layout[name] = {rename(source): (len(empty) // len(sources), *empty.shape[1:]) for source in sources}
    return layout


def _writers_name(name: str) -> str:
    start, _, last = name.rpartition(".")
    return f"{start}.memory_{last}" if name.startswith("blocks.") else f"memory_{name}"


def _strict_reader(tensors: Mapping[str, Tensor], layouts: list[Layout], path: Path) -> Callable[..., Tensor]:
    check_names(layouts, tensors.keys(), str(path))
    return lambda name, shape: checked_tensor(tensors[name], shape, f"{name} in {path}")


def _safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is missing, truncated or corrupt ({error}). Download it again.") from error
