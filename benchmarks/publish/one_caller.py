"""What one caller gets, and what each switch is worth."""

from __future__ import annotations

from benchmarks.diffusion import table as diffusion_table
from benchmarks.publish.results import result, table
from zerostream.compare import Ablation, tables
from zerostream.compare.recorded import FOLDER, recorded
from zerostream.compare.report import load


def ablations() -> str:
    parts = []
    for name, report in recorded().items():
        assert isinstance(report, Ablation)
        effects = tables.markdown_table(tables.effects_table(report))
        parts += [f"### {name.replace('-', ' ').capitalize()}", tables.provenance(report.context), effects]
    return "\n\n".join(parts)


def comparisons() -> str:
    found = [load(path) for path in sorted(FOLDER.glob("comparison-*.json"))]
    rows = [
        [
            each.context.workload,
            *(arm.switches for arm in each.arms),
            each.arms[1].speedup,
            f"{each.context.used_seconds:.0f} s of {each.context.budget_seconds:g}",
        ]
        for each in found
    ]
    return table(["", "A", "B", "B against A", "Budget used"], rows)


def voices() -> str:
    found = result("voices")
    firsts = [[row["voice"], tables.duration(row["first_audio_ms"])] for row in found["first_audio"]]
    texts = [
        [
            *(f"{row['characters']:,}", f"{row['audio_seconds']:,.0f} s", f"{row['seconds']:.1f} s", row["underruns"]),
            "{first_half:,} / {second_half:,} MB".format(**row["reserved_mb"]),
        ]
        for row in found["long_text"]
    ]
    return "\n\n".join(
        [
            f"0.6B Base on an {found['device']}, warm and all on, from reading the voice's file.",
            table(["Saved voice", "First audio"], firsts),
            table(["Characters", "Audio", "Took", "Underruns", "GPU memory, first / second half"], texts),
        ]
    )


def cold_start() -> str:
    found = result("cold_start")
    totals = ", ".join(f"{ms / 1e3:.2f} s" for ms in found["totals_ms"])
    shown = table(["Part of the median run", "ms"], list(found["parts_ms"].items()))
    return f"0.6B speech on an {found['device']}, in three workers: {totals}.\n\n{shown}"


def profile() -> str:
    whole = result("profile")
    parts = (
        table([f"{found['workload']}, {found['model']}", f"Calls a {found['step_name']}", "µs"], found["kernels"])
        for found in whole["profiles"]
    )
    return "\n\n".join([f"{whole['device']}.", *parts])


def books() -> str:
    found = result("books")
    titles = {
        "characters": "Characters",
        "segments": "Segments",
        "speech_seconds": "Speech, s",
        "generation_seconds": "Generation, s",
        "realtime_factor": "Times real time",
        "first_audio_ms": "First chunk, ms",
        "total_seconds": "To the finished M4B, s",
        "host_mb": "Host memory, MB",
        "gpu_mb": "GPU memory, MB",
    }
    first = found["books"][0]
    shown = table(list(titles.values()), [[f"{row[key]:,}" for key in titles] for row in found["books"]])
    return f"{first['device']} and {found['cores']} CPU cores, {found['date']}.\n\n{shown}"


def page() -> str:
    found = result("page")
    header = ["", "Output", "Arrived in", "Work", "Against a tenth", "No task over, CPU / wall", "Stop", "Gaps"]
    line = (
        "{workload}|{output_seconds:,.0f} s|{delivered_in_seconds} s|{work_ms:,} ms|{work_ratio}×|"
        "{longest_task_cpu_ms:.0f} / {longest_task_wall_ms:.0f} ms|{stop_page_ms} ms|{gaps}"
    )
    about = (
        "Chromium {chromium} and the server shared {cores} cores, whose load beforehand was {load_before}, on {date}."
    )
    return f"{about.format(**found)}\n\n{table(header, [line.format(**row).split('|') for row in found['rows']])}"


def generate() -> str:
    found = result("generate")
    rows = [
        [
            f"`{case['use']}`",
            "Sampled" if case["sampled"] else "Greedy",
            case["batch"],
            f"{case['tokens_per_second']:,.0f}",
        ]
        for case in found["cases"]
    ]
    about = f"{found['device']}, torch {found['versions']['torch']}, {found['date']}. Medians of {found['runs']} runs."
    return f"{about}\n\n{table(['`use`', 'Decoding', 'Batch', 'Tokens a second'], rows)}"


def diffusion() -> str:
    return diffusion_table(result("diffusion"))


SECTIONS = (ablations, comparisons, voices, cold_start, profile, books, page, generate, diffusion)
