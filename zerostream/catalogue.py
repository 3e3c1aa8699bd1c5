"""The workloads that the app serves, loaded at start-up."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from zerostream import speech, text
from zerostream.errors import DownloadError
from zerostream.workload import Workload

WORKLOADS: dict[str, tuple[Callable[[str], Workload], str]] = {
    "speech": (speech.Speech, speech.DEFAULT_MODEL),
    "text": (text.Text, text.DEFAULT_MODEL),
}


@dataclass
class Catalogue:
    workloads: dict[str, Workload] = field(default_factory=dict)
    substitutions: dict[str, str] = field(default_factory=dict)
    """For each workload that runs on seeded weights in place of those asked for, the cause."""


def load_catalogue(models: Mapping[str, str | None] | None = None) -> Catalogue:
    """Load each workload's model: the one in `models`, else `$ZEROSTREAM_<NAME>_MODEL`, else its default.

    One that cannot be downloaded is replaced by seeded weights, so that the app still starts.
    A checkpoint that is damaged or unsupported is an error.
    """
    catalogue = Catalogue()
    for number, (name, (create, default)) in enumerate(WORKLOADS.items(), 1):
        model = (models or {}).get(name) or os.environ.get(f"ZEROSTREAM_{name.upper()}_MODEL") or default
        _say(f"[{number}/{len(WORKLOADS)}] Loading {name}: {model}")
        start = time.perf_counter()
        try:
            workload = create(model)
            workload.load()
        except DownloadError as error:
            _say(f"      {error} Using seeded random weights, for timing only.")
            catalogue.substitutions[name] = str(error)
            workload = create("seeded-1.7b" if "1.7b" in model.lower() else "seeded")
            workload.load()
        catalogue.workloads[name] = workload
        _say(f"      Ready in {time.perf_counter() - start:.1f} s, with {workload.weights} weights.")
    return catalogue


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
