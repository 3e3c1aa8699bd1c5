"""Small diffusers pipelines with random weights, each with a function that draws one picture from a seed."""

import copy

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.helpers import randomised

diffusers = pytest.importorskip("diffusers")
FAMILIES = ("flux", "wan", "qwen", "sdxl")
WORDS = ["[pad]", "[unk]", "a", "lighthouse", "at", "dusk", "dawn", "in", "fog"]
PROMPT = "a lighthouse at dusk"


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[unk]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[pad]", model_max_length=8)


def denoiser(family, head=16, **changed):
    sizes = {"num_attention_heads": 2, "attention_head_dim": head, "num_layers": 2}
    axes = {"axes_dims_rope": (head // 4, head // 4, head // 2), "joint_attention_dim": 32}
    if family == "flux":
        own = {"in_channels": 16, "num_single_layers": 2, "pooled_projection_dim": 32}
        model = diffusers.FluxTransformer2DModel(**sizes | axes | own | changed)
    elif family == "qwen":
        model = diffusers.QwenImageTransformer2DModel(**sizes | axes | {"in_channels": 16, "out_channels": 4} | changed)
    elif family == "wan":
        own = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 64, "rope_max_seq_len": 64}
        model = diffusers.WanTransformer3DModel(**sizes | own | changed)
    else:
        model = diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(32, 32),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            attention_head_dim=2,
            norm_num_groups=4,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=80,
            cross_attention_dim=64,
        )
    return tamed(model)


def tamed(model):
    """Every weight is random, and no layer is so loud that a picture is all black and white."""
    for name, parameter in randomised(model).named_parameters():
        if name.endswith("bias"):
            parameter.data = (parameter - 1) / 3
        elif parameter.ndim > 3 and name.endswith("weight"):
            parameter.data = parameter * (parameter.shape[-1] / parameter[0].numel()) ** 0.5
        elif name.endswith("gamma"):
            parameter.data = 1 + 0.3 * parameter
    return model


def autoencoder():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    sizes = {"block_out_channels": (8, 8), "norm_num_groups": 2, "sample_size": 16}
    return tamed(diffusers.AutoencoderKL(**blocks, **sizes, shift_factor=0.1, scaling_factor=1.0, force_upcast=False))


def pipeline(family, head=16):
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(**text, vocab_size=16, projection_dim=32, bos_token_id=0, eos_token_id=2)
    t5 = {"vocab_size": 16, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    video = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    video |= {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    flow, model = diffusers.FlowMatchEulerDiscreteScheduler(), denoiser(family, head)
    if family == "flux":
        encoders = transformers.CLIPTextModel(clip), transformers.T5EncoderModel(transformers.T5Config(**t5))
        first, second = (encoder.eval() for encoder in encoders)
        pipe = diffusers.FluxPipeline(flow, autoencoder(), first, tokenizer(), second, tokenizer(), model)
    elif family == "wan":
        encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**t5)).eval()
        vae = tamed(diffusers.AutoencoderKLWan(**video))
        pipe = diffusers.WanPipeline(tokenizer(), encoder, vae, flow, transformer=model)
    elif family == "qwen":
        rope = {"rope_type": "default", "mrope_section": [2, 2, 4], "rope_theta": 1e4}
        config = transformers.Qwen2_5_VLConfig(
            text_config={**text, "vocab_size": 16, "num_key_value_heads": 2, "rope_parameters": rope},
            vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
        )
        encoder = transformers.Qwen2_5_VLForConditionalGeneration(config).eval()
        vae = tamed(diffusers.AutoencoderKLQwenImage(**video))
        pipe = diffusers.QwenImagePipeline(flow, vae, encoder, tokenizer(), model)
        pipe.prompt_template_encode, pipe.prompt_template_encode_start_idx = "{}", 0
    else:
        encoders = transformers.CLIPTextModel(clip), transformers.CLIPTextModelWithProjection(copy.deepcopy(clip))
        parts = *(encoder.eval() for encoder in encoders), tokenizer(), tokenizer(), model
        pipe = diffusers.StableDiffusionXLPipeline(
            autoencoder(), *parts, diffusers.EulerDiscreteScheduler(), add_watermarker=False
        )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(pipe, height=32, width=32, prompt=PROMPT, **given):
    """As a tensor, unless `output_type` says otherwise. Guidance multiplies every rounding error, so it is mild."""
    kind = type(pipe).__name__
    own = {"num_frames": 5} if "Wan" in kind else {}
    own |= {} if "XL" in kind else {"max_sequence_length": 8}
    own |= {} if "Qwen" in kind else {"guidance_scale": 1.2}
    given = {"num_inference_steps": 2, "output_type": "pt", **own, **given}
    return pipe(prompt, height=height, width=width, generator=torch.Generator().manual_seed(0), **given)[0]


def lora(pipe, rank=4, targets=("to_q", "to_v", "to_out.0", "net.2"), seed=1):
    """A LoRA file's tensors for the denoiser, as `load_lora_weights` takes them."""
    name, generator = "unet" if hasattr(pipe, "unet") else "transformer", torch.Generator().manual_seed(seed)
    tensors = {}
    for path, part in getattr(pipe, name).named_modules():
        if path.endswith(targets) and "lora" not in path:
            for half, shape in (("A", (rank, part.in_features)), ("B", (part.out_features, rank))):
                tensors[f"{name}.{path}.lora_{half}.weight"] = torch.randn(shape, generator=generator) / shape[1] ** 0.5
    return tensors
