"""The video tab."""

from __future__ import annotations

import inspect
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any

import gradio as gr

from zerostream.core.errors import RequestError
from zerostream.core.requests import Request
from zerostream.frontends.page.files import served_url
from zerostream.frontends.page.gpu_call import checking
from zerostream.frontends.page.streaming import steer
from zerostream.frontends.page.tab import Fields, Tab, examples
from zerostream.workloads.video import Video, mp4
from zerostream.workloads.video.config import SIZES
from zerostream.workloads.video.engine import VideoChunk
from zerostream.workloads.video.request import DEFAULT_SECONDS, VideoRequest, blocks_for

MAX_SECONDS = 120
"""The browser holds a whole stream in memory."""

EXAMPLES = {
    "Fox": [
        "A red fox trots through deep, fresh snow in a birch forest at sunrise. Its breath steams in the cold air, and "
        "powder sprays from its paws. The camera tracks alongside at ground level, with a shallow depth of field.",
        "",
    ],
    "Changing weather": [
        "A slow aerial shot follows a white sailing boat across a calm turquoise bay under a clear blue sky. "
        "Sunlight glitters on the water, and green cliffs rise in the distance.",
        "4: A slow aerial shot follows a white sailing boat across a grey, choppy bay as storm clouds gather overhead.",
    ],
    "Two scenes": [
        "A close-up of a potter's wet hands shaping a clay bowl on a spinning wheel, in a workshop full of warm light.",
        "5 cut: A row of glazed blue bowls stands on a wooden shelf by a window. The camera glides slowly past them.",
    ],
}


class VideoTab(Tab):
    title, verb, script, stylesheet, file_suffix = "Video", "Generate", "video.js", "video.css", ".mp4"
    output_html = """
        <video class="zs-screen" aria-label="Generated video" muted playsinline disableremoteplayback></video>
        <div class="zs-controls">
          <button class="zs-play" disabled>Play</button>
          <span class="zs-clock"></span>
          <a class="zs-download" download="video.mp4" hidden>Download MP4</a>
        </div>"""
    workload: Video

    @property
    def api_request(self) -> Callable[..., Request]:
        @wraps(self.workload.request)
        def limited(*args: Any, **kwargs: Any) -> Request:
            return _short_enough(self.workload.request(*args, **kwargs))

        limited.__signature__ = inspect.signature(self.workload.request, eval_str=True)  # type: ignore[attr-defined]
        return limited

    def form(self) -> Fields:
        hint = "What to show. Long, concrete descriptions work best."
        prompt = gr.Textbox(label="Prompt", lines=3, max_lines=8, placeholder=hint)
        timeline = gr.Textbox(
            label="Timeline",
            lines=2,
            info="Later prompts, one a line, each after its time in seconds. A cut starts a new scene.",
            placeholder="4: snow begins to fall\n8 cut: a harbour at night",
            render=False,
        )
        examples(EXAMPLES, [prompt, timeline])
        timeline.render()
        seconds = gr.Slider(1, MAX_SECONDS, DEFAULT_SECONDS, step=1, label="Seconds")
        with gr.Accordion("Size, decoder and seed", open=False):
            size = self._size_field()
            choices = [("TAEHV", "taehv"), ("Wan VAE", "wan")]
            decoder = gr.Radio(choices, value="taehv", label="Decoder", info="The Wan VAE is sharper, and much slower.")
            seed = self.seed_field()
        fields: Fields = {"prompt": prompt, "timeline": timeline, "seconds": seconds, "decoder": decoder, "seed": seed}
        return {**fields, "size": size}

    def _size_field(self) -> gr.Radio:
        """ZeroGPU's half of a card is expected to keep up with playback only at the smallest size."""
        own = "{1}x{0}".format(*self.workload.config.picture)
        offered = SIZES if own in SIZES else (own,)
        on_zero_gpu = os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")
        info = f"The model's own size, at which it was trained, is {own}. Smaller is faster."
        return gr.Radio(offered, value=offered[-1] if on_zero_gpu else own, label="Size", info=info)

    def add_endpoints(self) -> None:
        gr.api(steer_video, api_name="video_steer")

    def form_values(self, fields: Fields, values: Mapping[Any, Any]) -> dict[str, Any]:
        """Steering belongs to the player, so a comparison is never live."""
        return {**super().form_values(fields, values), "live": values.get("state") == "live"}

    def settled(self, request: VideoRequest, receipt: Mapping[str, Any]) -> dict[str, Any]:
        steered = {"timeline": receipt.get("timeline", "")} if request.live else {}
        return {**super().settled(request, receipt), **steered}

    def steerable(self, request: VideoRequest) -> bool:
        return request.live

    def request(self, values: dict[str, Any]) -> Request:
        return _short_enough(super().request(values))

    def payload(self, chunks: Sequence[VideoChunk]) -> dict[str, Any]:
        fragment = b"".join(chunk.fragment for chunk in chunks)
        cue = chunks[-1].steered
        steered = {"steered": {"prompt": cue.prompt, "cut": cue.cut}} if cue else {}
        return {"mp4": b64encode(fragment).decode(), "frames": sum(chunk.frames for chunk in chunks), **steered}

    def show(self, output: bytes) -> str:
        return f'<video controls loop muted playsinline src="{served_url(output, "video.mp4")}"></video>'

    def whole_file(self, messages: Iterator[dict[str, Any]]) -> bytes:
        return mp4.whole(b"".join(b64decode(message["mp4"]) for message in messages if message["type"] == "chunk"))


def steer_video(run: str, prompt: str, cut: bool = False) -> None:
    """Give a live video a new prompt, from its next block on.

    That block's chunk has `steered`. If the video ends first, the receipt's notes say so.

    Args:
        run: The id in the first message of /video_stream, called with live=True.
        prompt: What to show from now on.
        cut: Start a new scene, forgetting all that came before.
    """
    with checking():
        steer(run, {"prompt": prompt, "cut": cut})


def _short_enough(request: Request) -> Request:
    if request.max_steps > blocks_for(MAX_SECONDS):
        raise RequestError(f"The video is too long: the limit here is {MAX_SECONDS} seconds.")
    return request
