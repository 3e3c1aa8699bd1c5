"""The named endpoints. Each takes the parameters of its workload's `request` method, then some of its own."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import gradio as gr
from gradio.utils import get_function_description

from optim import CHOICES
from optim.measure.budget import DEFAULT_SECONDS
from zerostream.compare import Ablate, Ablation, Compare
from zerostream.compare.jobs import applicable
from zerostream.compare.study import check_batches
from zerostream.core.errors import RequestError
from zerostream.core.events import Delivery
from zerostream.core.parameters import describe
from zerostream.core.requests import Request
from zerostream.frontends.page.files import served
from zerostream.frontends.page.gpu_call import Gpu, caller_left, checking, events
from zerostream.frontends.page.panel import switches
from zerostream.frontends.page.speech_api import uploaded
from zerostream.frontends.page.streaming import messages
from zerostream.frontends.page.study_panels import MAX_BUDGET
from zerostream.frontends.page.tab import Tab
from zerostream.serving.jobs import StreamJob
from zerostream.serving.remote import as_service
from zerostream.serving.runner import default_options

_SET = f"all, none, or a comma-separated list of {', '.join(CHOICES)}; video also takes fp8_attention"
OWN_ARGUMENTS = {
    "use": f"The switches: {_SET}.",
    "a": f"The first set of switches: {_SET}.",
    "b": "The second set of switches.",
    "budget": f"The seconds to fit into, at most {MAX_BUDGET}.",
    "exhaustive": "Measure every combination, not only each switch added and removed.",
    "intelligibility": "Also transcribe each arm's output, and give its word error rate.",
    "streams": "Time this many at once, in a batch. Speech and text take more than one.",
}


def build(tab: Tab, gpu: Gpu) -> None:
    workload, name = tab.workload, tab.workload.name
    service = as_service(gpu, {name: workload})
    usual = str(tab.presets.use or default_options(workload))

    def stream_job(request: Request, use: str = usual) -> Any:
        return service.job(name, request, switches(use))

    def at_once(streams: int) -> int:
        if streams != 1:
            check_batches(workload)
        return streams

    def compare_job(
        request: Request, a: str = "none", b: str = "all", budget: float = DEFAULT_SECONDS, streams: int = 1
    ) -> Compare:
        return Compare(name, request, switches(a), switches(b), _budget(budget), streams=at_once(streams))

    def scored_job(
        request: Request,
        a: str = "none",
        b: str = "all",
        budget: float = DEFAULT_SECONDS,
        intelligibility: bool = False,
        streams: int = 1,
    ) -> Compare:
        return replace(compare_job(request, a, b, budget, streams), intelligibility=bool(intelligibility))

    def ablate_job(
        request: Request, use: str = "all", exhaustive: bool = False, budget: float = DEFAULT_SECONDS, streams: int = 1
    ) -> Ablate:
        return Ablate(name, request, applicable(switches(use), workload), exhaustive, _budget(budget), at_once(streams))

    def whole(job: StreamJob) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Returns the whole output and the receipt."""
        *happened, receipt = events(service, job, caller_left())
        output: Any = workload.join([event.chunk for event in happened if isinstance(event, Delivery)])
        if tab.file_suffix:
            file = name + tab.file_suffix
            output = gr.FileData(path=served(output, file), orig_name=file).model_dump()
        yield output, receipt.to_json()

    def stream(job: StreamJob) -> Iterator[dict[str, Any]]:
        """Yields messages of type status, chunk and, last, receipt."""
        yield from messages(tab, service, job)

    def compare(job: Compare) -> Iterator[dict[str, Any]]:
        """Times the switches `a` against the switches `b`, and returns the report."""
        *_, report = events(service, job, caller_left())
        yield report.to_json()

    def ablate(job: Ablate) -> Iterator[dict[str, Any]]:
        """Measures what each switch in `use` is worth. Yields the report after each round; the last is complete."""
        yield from (event.to_json() for event in events(service, job, caller_left()) if isinstance(event, Ablation))

    newer = [each.name for each in describe(workload.parameters) if each.kw_only] if workload.parameters else []
    publish = partial(_publish, newer=[*newer, "streams"])
    output_type = gr.FileData if tab.file_suffix else str
    publish(name, tab.api_request, stream_job, whole, tuple[output_type, dict])  # type: ignore[valid-type]
    publish(f"{name}_stream", tab.api_request, stream_job, stream, dict)
    publish(f"compare_{name}", tab.api_request, scored_job if workload.intelligibility else compare_job, compare, dict)
    publish(f"ablate_{name}", tab.api_request, ablate_job, ablate, dict)
    tab.add_endpoints()


def _publish(
    name: str,
    check: Callable[..., Request],
    make_job: Callable[..., Any],
    serve: Callable[[Any], Iterator[Any]],
    returns: Any,
    newer: Collection[str],
) -> None:
    shared = [_as_upload(parameter) for parameter in inspect.signature(check, eval_str=True).parameters.values()]
    own = list(inspect.signature(make_job, eval_str=True).parameters.values())[1:]
    # Clients may pass arguments by position, so parameters that are newer than the endpoint come after its own.
    ordered = sorted(shared + own, key=lambda parameter: parameter.name in newer)
    parameters = [parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD) for parameter in ordered]
    files = [name for name, taken in inspect.signature(check, eval_str=True).parameters.items() if _is_file(taken)]

    def endpoint(*values: Any) -> Iterator[Any]:
        given = {parameter.name: value for parameter, value in zip(parameters, values, strict=False)}
        with checking():
            given |= {name: uploaded(given[name]) for name in files if name in given}
            job = make_job(
                check(**{each.name: given[each.name] for each in shared if each.name in given}),
                **{each.name: given[each.name] for each in own if each.name in given},
            )
        yield from serve(job)

    described = {**get_function_description(check)[1], **OWN_ARGUMENTS}
    lines = "".join(f"\n    {parameter.name}: {described.get(parameter.name, '')}" for parameter in parameters)
    endpoint.__name__, endpoint.__doc__ = (
        name,
        f"{name.replace('_', ' ').capitalize()}. {serve.__doc__}\n\nArgs:{lines}",
    )
    endpoint.__signature__ = inspect.Signature(parameters, return_annotation=returns)  # type: ignore[attr-defined]
    endpoint.__annotations__ = {**{parameter.name: parameter.annotation for parameter in parameters}, "return": returns}
    gr.api(endpoint, api_name=name)


def _is_file(parameter: inspect.Parameter) -> bool:
    return Path in (parameter.annotation, *get_args(parameter.annotation))


def _as_upload(parameter: inspect.Parameter) -> inspect.Parameter:
    """A client uploads a file, and never names one of the server's."""
    return parameter.replace(annotation=gr.FileData | None) if _is_file(parameter) else parameter


def _budget(seconds: float) -> float:
    if isinstance(seconds, int | float) and seconds > MAX_BUDGET:
        raise RequestError(f"The budget is too large: the limit here is {MAX_BUDGET} seconds.")
    return seconds
