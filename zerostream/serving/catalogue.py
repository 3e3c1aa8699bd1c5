"""The workloads that the app serves, loaded at start-up."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from zerostream.core.errors import DownloadError, RequestError
from zerostream.core.progress import say
from zerostream.core.workload import Workload
from zerostream.weights.hub import RefusedError
from zerostream.workloads.registry import WORKLOADS
from zerostream.workloads.transcription import smart_turn


@dataclass
class Catalogue:
    workloads: dict[str, Workload] = field(default_factory=dict)
    substitutions: dict[str, str] = field(default_factory=dict)
    """For each workload that runs on seeded weights in place of those asked for, the cause."""


def served_models(setting: str | None = None) -> dict[str, str | None]:
    """Read `NAME[=MODEL],...`, by default from `$ZEROSTREAM_MODELS`. With no setting, every workload is served.

    A name given twice gets its models joined by commas, which speech offers on its tab.
    """
    chosen: dict[str, list[str]] = {}
    for entry in filter(str.strip, (setting or os.environ.get("ZEROSTREAM_MODELS", "")).split(",")):
        name, _, model = map(str.strip, entry.partition("="))
        if name not in WORKLOADS:
            raise RequestError(f"Unknown workload {name!r} in the list of models: choose from {', '.join(WORKLOADS)}.")
        chosen.setdefault(name, []).extend(filter(None, [model]))
    return {name: ",".join(models) or None for name, models in chosen.items()} or dict.fromkeys(WORKLOADS)


def load_catalogue(models: Mapping[str, str | None] | None = None) -> Catalogue:
    """Load each workload in `models`, where None means its default model."""
    catalogue = Catalogue()
    models = {name: model or WORKLOADS[name].roomy_default() for name, model in (models or served_models()).items()}
    _check(models)
    for number, (name, model) in enumerate(models.items(), 1):
        say(f"[{number}/{len(models)}] Loading {name}")
        start = time.perf_counter()
        workload, cause = WORKLOADS[name].for_app(model)
        catalogue.workloads[name] = workload
        if cause:
            catalogue.substitutions[name] = cause
        say(f"      Ready in {time.perf_counter() - start:.1f} s, with {workload.weights} weights.")
    hears = "transcription" in models and catalogue.workloads["transcription"].weights == "trained"
    if hears and (cause := smart_turn.find()[1]):  # now, so that no caller waits for it
        say(f"      {cause} A conversation's turns will end by server_vad.")
    return catalogue


def _check(models: Mapping[str, str | None]) -> None:
    """A mistake in the last model should not wait for the first one's gigabytes."""
    say("Checking the models")
    for name, model in models.items():
        # One at a time as well, or one that cannot be downloaded would hide the rest.
        parts = model.split(",") if model and not Path(model).expanduser().is_dir() else []
        for each in dict.fromkeys([*parts, model]):
            try:
                WORKLOADS[name].check(each)
            except RefusedError:
                raise
            except DownloadError:
                pass  # it is tried again in its turn, and then stood in for
