"""Video on the command line and in the app."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import torch

from zerostream.core.errors import RequestError
from zerostream.core.progress import say
from zerostream.core.requests import Request
from zerostream.core.spec import WorkloadSpec
from zerostream.core.workload import Workload
from zerostream.workloads.video.config import FULL
from zerostream.workloads.video.request import DECODERS, DEFAULT_SECONDS, MAX_SECONDS
from zerostream.workloads.video.workload import DEFAULT_MODEL, Video

TINY = "seeded-tiny"


class VideoSpec(WorkloadSpec):
    create, default_model, purpose, file = Video, DEFAULT_MODEL, "stream video from a prompt", "F.mp4"

    def add_flags(self, parser: ArgumentParser) -> None:
        parser.add_argument("prompt", metavar="PROMPT", help="what to show")
        length = f"the length, up to {MAX_SECONDS} (default: {DEFAULT_SECONDS})"
        parser.add_argument("--seconds", type=float, metavar="S", help=length)
        parser.add_argument("--blocks", type=int, metavar="N", help="the length in blocks of 12 frames")
        later = "a later prompt, as 'SECONDS: PROMPT' or 'SECONDS cut: PROMPT'; repeat it, or give several lines"
        parser.add_argument("--timeline", action="append", metavar="LINE", help=later)
        parser.add_argument("--decoder", choices=DECODERS, default=DECODERS[0], help="wan is sharper, and much slower")

    def request(self, workload: Workload, args: Namespace) -> Request:
        if isinstance(workload, Video) and workload.config == FULL and not torch.cuda.is_available():
            raise RequestError(f"Video needs a CUDA GPU. To try the command without one, add --model {TINY}.")
        return super().request(workload, Namespace(**{**vars(args), "timeline": "\n".join(args.timeline or [])}))

    def for_app(self, model: str | None) -> tuple[Workload, str | None]:
        if torch.cuda.is_available() or model == TINY:
            return super().for_app(model)
        cause = "Video needs a CUDA GPU, so its weights were not downloaded, and a tiny model stands in."
        say(f"      {cause}")
        return super().for_app(TINY)[0], cause
