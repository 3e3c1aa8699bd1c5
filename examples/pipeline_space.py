import spaces  # isort: skip  (it must be imported before torch)
import gradio as gr
import torch
from diffusers import DiffusionPipeline
from PIL.Image import Image

import optim

pipe = DiffusionPipeline.from_pretrained("black-forest-labs/FLUX.1-schnell", dtype=torch.bfloat16).to("cuda")
store = optim.Store()
fast = optim.accelerate(pipe, "all", store=store, keep_originals=False)


def draw(prompt: str, width: int = 1024, height: int = 1024) -> Image:
    return fast(prompt, width=width, height=height, num_inference_steps=4, guidance_scale=0.0).images[0]


spaces.GPU(duration=900)(lambda: draw("A lighthouse at dusk."))()  # builds the packages, which serve every size
store.compile = False  # so that no visitor's quota ever pays for a compile
sizes = [gr.Slider(256, 1536, 1024, step=16, label=label) for label in ("Width", "Height")]
gr.Interface(spaces.GPU(duration=30)(draw), ["text", *sizes], "image", flagging_mode="never").launch()
