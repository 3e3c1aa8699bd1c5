"""A report as plain sentences and tables, which the Markdown and the page both render."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from optim import Options
from optim.measure.budget import plural
from optim.measure.fidelity import Fidelity
from optim.measure.report import fidelity_cost, ratio, snippet
from zerostream.compare.report import Ablation, Arm, Comparison, Context, Report

ABSENT = "–"
ARCHITECTURES = {
    ("speech", "seeded"): "Qwen3-TTS 0.6B",
    ("speech", "seeded-base"): "Qwen3-TTS 0.6B Base",
    ("speech", "seeded-1.7b"): "Qwen3-TTS 1.7B",
    ("speech", "seeded-1.7b-base"): "Qwen3-TTS 1.7B Base",
    ("speech", "seeded-1.7b-design"): "Qwen3-TTS 1.7B VoiceDesign",
    ("text", "seeded"): "SmolLM2 135M",
    ("text", "seeded-1.7b"): "Qwen3 1.7B",
    ("video", "seeded"): "Causal Wan 2.1 1.3B",
    ("video", "seeded-1.7b"): "Causal Wan 2.1 1.3B",
}
"""The published model whose shapes each full-size seeded model has."""
CPU_CAVEAT = (
    "A CPU's verdict says nothing about a GPU: there the switches save kernel launches and memory traffic, "
    "while a CPU runs plain torch in place of the kernels."
)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    detail: bool = False
    """The page folds it away."""


def headline(report: Comparison | Ablation) -> str:
    if isinstance(report, Ablation):
        return f"Winning set{'' if report.complete else ' so far'}: {spaced(report.winner)}"
    return f"B is {report.speedup}" if report.speedup.detectable else f"A against B: {report.speedup}"


def decision(report: Comparison | Ablation) -> str:
    """One sentence to decide from: which arm is faster, and what that costs."""
    if isinstance(report, Ablation):
        winner = set(Options.parse(report.winner).names)
        found = [arm for arm in report.arms if set(arm.engaged) == winner]
        if not winner or not found:
            return "No set of switches is both faithful and detectably faster than all off."
        best = max(found, key=lambda arm: arm.speedup.ratio)
        cost = _cost(best.fidelity, report.floor)
        return f"The winning set is {best.speedup.ratio:#.3g}× as fast as all off, and {cost}."
    a, b = (f"{name} ({spaced(arm.switches)})" for name, arm in zip("AB", report.arms, strict=False))
    times = report.speedup.ratio
    if not report.speedup.detectable:
        speed = f"Neither {a} nor {b} is detectably faster"
    else:
        speed = f"{b} is {times:#.3g}× as fast as {a}" if times > 1 else f"{a} is {1 / times:#.3g}× as fast as {b}"
    return f"{speed}, and {_cost(report.fidelity, report.floor)}."


def basis(report: Comparison | Ablation) -> str:
    """How much the decision rests on. A tight budget can leave only a few steps."""
    context, forced = report.context, min(arm.fidelity.steps for arm in report.arms[1:] or report.arms)
    return (
        f"The speed rests on {plural(context.rounds, 'round')} of {plural(context.steps, context.step_name)}, "
        f"and the fidelity on {plural(forced, context.step_name)}."
    )


def cut_short(report: Comparison) -> list[str]:
    """Why the two outputs may stop in mid-sentence. It does not tell them apart."""
    if notes := [note for note in report.context.notes if "the outputs were shortened" in note]:
        return [f"These samples were cut short. {note} A larger budget gives longer ones." for note in notes]
    limited = {report.a["stop_reason"], report.b["stop_reason"]} & {"max_tokens", "max_frames"}
    return [f"These samples were cut short at the {report.context.step_name} limit."] if limited else []


def _cost(fidelity: Fidelity, floor: Fidelity | None) -> str:
    """Against the error of BF16 itself, which everyone who serves a model already accepts."""
    measure = "kl" if fidelity.latent_error is None else "latent_error"
    error, yardstick = getattr(fidelity, measure), getattr(floor, measure, None)
    if error is None:
        return "the difference between their outputs is not finite"
    if error <= 0:
        return "their outputs do not differ"
    if not yardstick or yardstick < 0:
        cost = f"their outputs differ by {fidelity_cost(fidelity)}"
    elif (times := error / yardstick) < 0.01:
        cost = "their outputs differ by under a hundredth of BF16's own error"
    else:
        cost = f"their outputs differ by {format(times, ',.0f' if times >= 10 else '.2g')} times BF16's own error"
    if fidelity.top1 is not None:
        usual = "" if floor is None or floor.top1 is None else f" ({floor.top1:.1%} for BF16 against float32)"
        cost += f", with the same top token {fidelity.top1:.1%} of the time{usual}"
    return cost if fidelity.acceptable else f"{cost}, which is too far to trust"


def model_name(workload: str, model: str) -> str:
    return ARCHITECTURES.get((workload, model), model)


def provenance(context: Context) -> str:
    weights = {"trained": "trained weights", "given": "its own weights"}.get(context.weights, "seeded random weights")
    versions = ", ".join(f"{name} {version}" for name, version in context.versions.items())
    return (
        f"{model_name(context.workload, context.model)} with {weights}, in {context.dtype} on {context.device} "
        f"({versions}), {context.date}. "
        f"{context.rounds} rounds of {plural(context.steps, context.step_name)}, seed {context.seed}, "
        f"in {context.used_seconds:.1f} s of a {context.budget_seconds:g} s budget."
    )


def notes(report: Report) -> list[str]:
    found = [f"{name} was skipped: {why}." for arm in report.arms for name, why in arm.skipped.items()]
    found += [
        f"Fidelity is outside its limit for {spaced(arm.switches)}."
        for arm in report.arms
        if not arm.fidelity.acceptable
    ]
    if isinstance(report, Comparison):
        found += [f"{score.label}, {arm}: {score.note}" for arm, score in zip("AB", report.scores, strict=False)]
    if report.context.weights not in ("trained", "given"):
        found.append("The weights are random, so fidelity shows numerical agreement and not quality.")
    if report.context.device == "cpu":
        found.append(CPU_CAVEAT)
    return list(dict.fromkeys([*found, *report.context.notes]))


def tables(report: Comparison | Ablation) -> list[Table]:
    if isinstance(report, Comparison):
        return [_side_by_side(report), *_fidelity_tables("B against A", report.fidelity, report)]
    everything = report.arms[-1]
    fidelity = _fidelity_tables(f"{spaced(everything.switches)} against none", everything.fidelity, report)
    return [effects_table(report), *fidelity, arms_table(report)]


def effects_table(report: Ablation) -> Table:
    rows = [
        [e.switch, ratio(e.alone), ratio(e.in_all), fidelity_cost(e.fidelity), e.verdict, e.reason]
        for e in report.effects
    ]
    return Table("Verdicts", ["Switch", "Added alone", "Within all-on", "Fidelity cost", "Verdict", "Why"], rows)


def arms_table(report: Report) -> Table:
    columns = _measures(report.context)
    rows = [
        [
            spaced(arm.switches),
            ratio(arm.speedup),
            *(show(arm) for show in columns.values()),
            fidelity_cost(arm.fidelity),
        ]
        for arm in sorted(report.arms, key=lambda arm: -arm.speedup.ratio)
    ]
    return Table(f"All {len(rows)} sets", ["Switches", "Speed-up", *columns, "Fidelity cost"], rows, detail=True)


def _side_by_side(report: Comparison) -> Table:
    a, b = report.arms[:2]
    steps, unit = report.break_even_steps, report.context.step_name
    rows = [
        ["Engaged", *(", ".join(arm.engaged) or "none" for arm in (a, b))],
        *([label, show(a), show(b)] for label, show in _measures(report.context).items()),
        [
            "Set-up breaks even",
            "",
            "not detectably" if steps is None else f"after {steps:,} {unit}s" if steps else "at once",
        ],
    ]
    if len(report.scores) == 2:
        shown = ("withheld" if score.value is None else f"{score.value:.1%}" for score in report.scores)
        rows.append([report.scores[0].label, *shown])
    return Table("Speed and cost", ["", f"A: {spaced(a.switches)}", f"B: {spaced(b.switches)}"], rows)


def _measures(context: Context) -> dict[str, Callable[[Arm], str]]:
    seconds = context.step_seconds
    real_time: dict[str, Callable[[Arm], str]] = {}
    if seconds:
        real_time["Real time"] = lambda arm: f"{arm.steps_per_second * seconds:.3g}×"
    return {
        f"{context.step_name.capitalize()}s a second": lambda arm: (
            f"{arm.steps_per_second:,.{1 + (arm.steps_per_second < 10)}f}"
        ),
        **real_time,
        "First chunk": lambda arm: duration(arm.first_chunk_ms),
        "Step p50 / p95": lambda arm: f"{duration(arm.step_p50_ms)} / {duration(arm.step_p95_ms)}",
        "Peak GPU memory": lambda arm: _optional(arm.peak_memory_mb, "{:,.0f} MB"),
        "Kernels / launches a step": lambda arm: " / ".join(
            _optional(count, "{:,}") for count in (arm.kernels_per_step, arm.launches_per_step)
        ),
        "Set-up": lambda arm: duration(arm.setup_ms),
    }


def _fidelity_tables(label: str, fidelity: Fidelity, report: Comparison | Ablation) -> list[Table]:
    floor, own = report.floor, report.context.workload == "model"
    if fidelity.latent_error is not None:
        title = "Fidelity of the output" if own or floor is None else "Fidelity, over one pass with a full window"
        return [_picture_table(title, {label: fidelity, "Floor: BF16 against float32": floor})]
    header = ["Mean KL", "p99 KL", "Top-1 agreement"]

    def cells(found: Fidelity) -> list[str]:
        return [_optional(found.kl, "{:.2g}"), _optional(found.kl_p99, "{:.2g}"), _optional(found.top1, "{:.1%}")]

    rows = [[label, *cells(fidelity)], *([["Floor: BF16 against float32", *cells(floor)]] if floor else [])]
    found = [Table(f"Fidelity, over {fidelity.steps} teacher-forced steps", ["", *header], rows)]
    if fidelity.codebooks:
        floors = dict(enumerate(floor.codebooks if floor else []))
        rows = [
            [str(index), *cells(book), _optional(floors[index].kl if index in floors else None, "{:.2g}")]
            for index, book in enumerate(fidelity.codebooks)
        ]
        found.append(Table("Fidelity by codebook", ["Codebook", *header, "Floor KL"], rows, detail=True))
    return found


def _picture_table(title: str, measured: dict[str, Fidelity | None]) -> Table:
    rows = [
        [label, _optional(found.latent_error, "{:.2%}"), _optional(found.psnr, "{:.1f} dB")]
        for label, found in measured.items()
        if found
    ]
    return Table(title, ["", "Relative error", "Decoded PSNR"], rows)


def duration(ms: float) -> str:
    return f"{ms / 1e3:.1f} s" if ms >= 999.5 else f"{ms:.3g} ms"


def spaced(switches: str) -> str:
    return switches.replace(",", ", ")


def _optional(value: float | None, template: str) -> str:
    return ABSENT if value is None else template.format(value)


def markdown_table(table: Table) -> str:
    lines = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join("| " + " | ".join(map(_escaped, line)) + " |" for line in lines)


def markdown(report: Comparison | Ablation) -> str:
    verdict = f"{decision(report)} {basis(report)}"
    parts = [f"## {_escaped(headline(report))}", _escaped(verdict), _escaped(provenance(report.context))]
    for table in tables(report):
        parts += [f"### {_escaped(table.title)}", markdown_table(table)]
    if isinstance(report, Ablation):
        parts.append(f"```python\n{snippet(Options.parse(report.winner), report.context.workload)}\n```")
    if listed := notes(report):
        parts.append("\n".join(f"- {_escaped(note)}" for note in listed))
    return "\n\n".join(parts) + "\n"


def _escaped(text: str) -> str:
    """A report's text stays text: one line, with no markup or control characters of its own."""
    line = "".join(character if character.isprintable() else " " for character in text)
    return re.sub(r"[\\`*\[\]<>|&#]|(?<!\w)_|_(?!\w)", lambda match: "\\" + match[0], line)
