"""Video on the command line and in the app."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

import torch

from zerostream.core.errors import RequestError
from zerostream.core.progress import say
from zerostream.core.requests import Request
from zerostream.core.spec import WorkloadSpec
from zerostream.core.workload import Workload
from zerostream.weights.checkpoints import read_json
from zerostream.workloads.video.config import FULL
from zerostream.workloads.video.loader import MODEL_FILES
from zerostream.workloads.video.workload import DEFAULT_MODEL, Video

TINY = "seeded-tiny"


class VideoSpec(WorkloadSpec):
    create, default_model, purpose, file = Video, DEFAULT_MODEL, "stream video from a prompt", "F.mp4"

    def fits(self, folder: Path) -> bool:
        config = read_json(path) if (path := folder / "config.json").exists() else {}
        return {"ffn_dim", "num_heads"} <= config.keys() or any((folder / name).is_file() for name in MODEL_FILES)

    def open(self, model: str | None) -> Workload:
        workload = super().open(model)
        if isinstance(workload, Video) and workload.config.width >= FULL.width and not torch.cuda.is_available():
            raise RequestError(f"Video needs a CUDA GPU. To try it without one, add --model {TINY}.")
        return workload

    def check(self, model: str | None) -> None:
        Video(model or DEFAULT_MODEL)  # without a GPU the app stands a tiny model in, so that is no error here

    def request(self, workload: Workload, args: Namespace) -> Request:
        return super().request(workload, Namespace(**{**vars(args), "timeline": "\n".join(args.timeline or [])}))

    def for_app(self, model: str | None) -> tuple[Workload, str | None]:
        if torch.cuda.is_available() or model == TINY:
            return super().for_app(model)
        cause = "Video needs a CUDA GPU, so its weights were not downloaded, and a tiny model stands in."
        say(f"      {cause}")
        return super().for_app(TINY)[0], cause
