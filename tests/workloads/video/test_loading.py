"""Checkpoints in the published layouts, and the ways they go wrong."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import published, relative_error, run, runner_for
from zerostream.core.errors import CheckpointError
from zerostream.workloads.video import Video, loader
from zerostream.workloads.video.config import FULL, TINY
from zerostream.workloads.video.decoders import Taehv
from zerostream.workloads.video.model import Transformer
from zerostream.workloads.video.weights import UMT5_TINY

PATH = Path("model.pt")


def listed(name):
    """Tensors of the published names and shapes, which take no memory."""
    rows = [line.split("\t") for line in published(f"wan/derived/{name}").read_text().splitlines()[1:]]
    return {row[0]: torch.zeros((), dtype=torch.bfloat16).expand(*map(int, row[-1].split("x"))) for row in rows}


@pytest.mark.parametrize("prefix", ["model.", "model._fsdp_wrapped_module."])
def test_a_file_with_exactly_the_published_names_loads_as_two_weight_sets(prefix, tmp_path):
    tensors = {prefix + name.removeprefix("model."): tensor for name, tensor in listed("sgf_plus_keys.tsv").items()}
    torch.save({"generator_ema": tensors}, tmp_path / PATH)
    read = {name: tensor.to("meta") for name, tensor in loader.read_generator(tmp_path / PATH).items()}
    sets = loader.weight_sets(read, FULL, PATH)
    assert [sum(weight.numel() for weight in one.parameters()) for one in sets] == [1_418_996_800] * 2

    del read["blocks.7.ffn.2.memory_bias"]
    with pytest.raises(CheckpointError, match=r"lacks tensor blocks\.7\.ffn\.2\.memory_bias\.$"):
        loader.weight_sets(read, FULL, PATH)
    one_set = {name: tensor for name, tensor in read.items() if "memory_" not in name}
    assert len(loader.weight_sets(one_set, FULL, PATH)) == 1
    with pytest.raises(CheckpointError, match=r"unexpected tensor blocks\.0\.lora"):
        loader.weight_sets({**one_set, "blocks.0.lora": torch.zeros(1)}, FULL, PATH)


def test_the_published_taehv_names_load_and_an_oversized_weight_keeps_its_last_rows(tmp_path):
    tensors = {name: torch.randn(tensor.shape).half() for name, tensor in listed("taew2_1_keys.tsv").items()}
    tensors["decoder.7.conv.weight"] = oversized = torch.randn(512, 256, 1, 1).half()
    save_file(tensors, tmp_path / "tae")
    assert torch.equal(loader.load_taehv(tmp_path / "tae").decoder[7].conv.weight, oversized[256:])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(b"PK\x03\x04 cut short"), "truncated or corrupt"),
        (lambda path: torch.save({"generator_ema": Path("code")}, path), "not safe to load"),
        (lambda path: torch.save({"critic": {}}, path), "no 'generator_ema'"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(write, cause, tmp_path):
    write(tmp_path / PATH)
    with pytest.raises(CheckpointError, match=cause):
        loader.read_generator(tmp_path / PATH)


def write_text_encoder(folder):
    from transformers import UMT5Config, UMT5EncoderModel

    stock = UMT5EncoderModel(UMT5Config(**UMT5_TINY)).eval()
    stock.set_input_embeddings(stock.shared)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**UMT5_TINY, "tie_word_embeddings": False}))
    for parameter in stock.parameters():
        parameter.data = (0.3 * torch.randn_like(parameter)).bfloat16().float()
    save_file({k: v for k, v in stock.state_dict().items() if "embed_tokens" not in k}, folder / "model.safetensors")
    return stock


def test_a_umt5_file_with_only_the_shared_embedding_encodes_like_transformers_with_a_mask(tmp_path, video, monkeypatch):
    stock = write_text_encoder(tmp_path)
    monkeypatch.setattr(video.parts, "text_encoder", lambda *_: loader.load_text_encoder(tmp_path).float())
    engine = runner_for(video).engine
    found, ids = engine.encode((5, 9, 200, 1)), torch.tensor([[5, 9, 200, 1] + [0] * 508])
    assert relative_error(found[:4], stock(ids, ids != 0).last_hidden_state[0, :4]) < 1e-5
    assert (found.shape, found[4:].any()) == ((512, 32), False)
    assert relative_error(engine.encode((6, 8, 100, 1)), found) > 0.1


def test_a_folder_with_every_part_streams_through_both_decoders(tmp_path):
    diffusers, _, _ = map(pytest.importorskip, ("diffusers", "ftfy", "av"))
    from dataclasses import replace

    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    sizes = {"num_layers": 2, "dim": 96, "ffn_dim": 160, "num_heads": 3, "text_dim": 32}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    layout = loader._layout(Transformer(TINY), str)
    tensors = {
        f"model.{name}": 0.1 * torch.randn(shape) for sources in layout.values() for name, shape in sources.items()
    }
    torch.save({"generator_ema": tensors}, tmp_path / PATH)
    write_text_encoder(tmp_path / "text_encoder")
    save_file(Taehv().state_dict(), tmp_path / loader.TAEHV_FILE)
    diffusers.AutoencoderKLWan(base_dim=4).save_pretrained(tmp_path / "vae")
    tokenizer = Tokenizer(models.WordLevel({"?": 3, "fish": 4, "&": 5, "chips": 6, ",": 7}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    (tmp_path / "tokenizer").mkdir()
    tokenizer.save(str(tmp_path / "tokenizer" / "tokenizer.json"))

    video = Video(str(tmp_path))
    video.config = video.parts.config = replace(video.config, picture=(32, 32))
    runner = runner_for(video)
    for decoder in ("taehv", "wan"):
        request = video.request("fish &amp;amp;\n chips，", blocks=2, decoder=decoder)
        result = run(runner, request)
        assert request.cues[0].tokens == (4, 5, 6, 7, 1)
        assert ([chunk.frames for chunk in result.chunks], result.receipt.weights) == ([9, 12], "trained")
