"""What a workload supplies to get its tab and its endpoints."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import gradio as gr

from optim import Options, Sampling
from zerostream.core.errors import RequestError
from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.frontends.page.gpu_call import Gpu

Fields = dict[str, gr.components.Component]
"""Input components, by the name of the `request` parameter that each one fills."""


@dataclass(frozen=True)
class Presets:
    """The page's first values. None is the usual default."""

    use: Options | None = None
    seed: int | None = None
    temperature: float | None = None


class Tab(ABC):
    title: ClassVar[str]
    verb: ClassVar[str]
    script: ClassVar[str]
    """The asset that defines `output`, the object that shows this workload's chunks."""
    output_html: ClassVar[str]
    file_suffix: ClassVar[str | None] = None
    """Set where the whole output is a file."""

    stylesheet: ClassVar[str | None] = None
    """An asset with rules of its own."""
    whole_file: Callable[[Iterator[dict[str, Any]]], bytes] | None = None
    """Makes the download from a run's messages, where the browser cannot."""

    def __init__(self, workload: Workload, presets: Presets, gpu: Gpu) -> None:
        self.workload, self.presets, self.gpu = workload, presets, gpu

    @property
    def api_request(self) -> Callable[..., Request]:
        """Checks an API call. Its typed parameters become the endpoints', and its docstring's `Args` describe them."""
        return self.workload.request

    def add_endpoints(self) -> None:  # noqa: B027
        """Publish any endpoints beyond the usual four."""

    @abstractmethod
    def form(self) -> Fields:
        """Lay out the inputs and their examples. On a phone the first comes above the output, and the rest below."""

    @abstractmethod
    def payload(self, chunks: Sequence[Any]) -> dict[str, Any]:
        """Consecutive chunks as JSON, for the page and the streaming endpoint."""

    def page_payload(self, chunks: Sequence[Any]) -> dict[str, Any]:
        """Where the page needs more than the endpoint gives."""
        return self.payload(chunks)

    @abstractmethod
    def show(self, output: Any) -> str:
        """A whole output as HTML, for a comparison."""

    def form_values(self, fields: Fields, values: Mapping[Any, Any]) -> dict[str, Any]:
        """By name, from an event's values by component. Under `"state"` those have what `output.state()` returned."""
        return {name: values[field] for name, field in fields.items()}

    def request(self, values: dict[str, Any]) -> Request:
        """From the form's values. The seed is typed as text, so that it can be left empty."""
        seed = (values["seed"] or "").strip()
        if seed and not (seed.isdecimal() and len(seed) < 20):
            raise RequestError("The seed must be a whole number, 0 or more, or empty for a random one.")
        return self.workload.request(**{**values, "seed": int(seed) if seed else None})

    def settled(self, request: Any, receipt: Mapping[str, Any]) -> dict[str, Any]:
        """By name, the values that a run settled for itself. With the form as it was, they repeat it."""
        return {"seed": str(receipt["seed"])}

    def steerable(self, request: Any) -> bool:
        """Whether its caller may send it messages while it runs."""
        return False

    def seed_field(self) -> gr.Textbox:
        seed = self.presets.seed
        return gr.Textbox("" if seed is None else str(seed), label="Seed", placeholder="random", max_lines=1)

    def sampling_fields(self, defaults: Sampling) -> Fields:
        temperature = defaults.temperature if self.presets.temperature is None else self.presets.temperature
        return {
            "temperature": gr.Slider(0, 2, temperature, step=0.05, label="Temperature", info="0 is greedy"),
            "top_k": gr.Slider(0, 200, defaults.top_k, step=1, label="Top-k", info="0 cuts nothing"),
            "top_p": gr.Slider(0.05, 1, defaults.top_p, step=0.01, label="Top-p"),
            "repetition_penalty": gr.Slider(1, 2, defaults.repetition_penalty, step=0.01, label="Repetition penalty"),
            "seed": self.seed_field(),
        }


def examples(rows: Mapping[str, list[str]], inputs: list[Any], clearing: Any = None) -> None:
    """By label. On a phone they stay with the first input. `clearing` is a file that would be used in their place."""
    if rows:
        with gr.Column(elem_classes="zs-lead"):
            labels = list(rows)
            shown = gr.Examples(
                list(rows.values()), inputs, example_labels=labels, cache_examples=False, api_visibility="private"
            )
            if clearing is not None:
                shown.dataset.click(None, None, clearing, js="() => null", api_visibility="private")


def asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text(encoding="utf-8")
