"""The requests that are served by a pipeline, and not by one session."""

from __future__ import annotations

from typing import Any

from zerostream.core.requests import Request
from zerostream.pipelines.narration.pipeline import Narration, Paced
from zerostream.workloads.speech.narration_request import NarrationRequest, PacedRequest

PIPELINES: dict[type[Request], Any] = {NarrationRequest: Narration, PacedRequest: Paced}
