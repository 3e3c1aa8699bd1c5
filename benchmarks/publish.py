"""Write the committed results into the docs: `python -m benchmarks.publish`."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.diffusion import table as diffusion_table
from benchmarks.load import describe
from benchmarks.load_chart import PUBLISHED, chart
from benchmarks.race import UNITS
from zerostream.compare import Ablation, charts, tables
from zerostream.compare.recorded import FOLDER, recorded
from zerostream.compare.report import load
from zerostream.workloads.video.config import SIZES

ROOT = Path(__file__).parents[1]


def _result(name: str) -> Any:
    return json.loads((FOLDER / f"{name}.json").read_text())


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return tables.markdown_table(tables.Table("", header, [[str(cell) for cell in row] for row in rows]))


def _course(row: dict[str, Any]) -> str:
    size = {"seeded": "0.6B", "seeded-1.7b": "1.7B"}.get(row["model"], row["model"])
    return f"{row['workload'].capitalize()} {size}"


def _speech_and_text(race: dict[str, Any]) -> list[dict[str, Any]]:
    """Video has a table of its own, so that its rate stands once."""
    return sorted((row for row in race["rows"] if row["workload"] != "video"), key=_course)


def _engine(row: dict[str, Any]) -> str:
    return f"{row['engine']}, on {row['date']}" if "date" in row else str(row["engine"])


def _video_peers(race: dict[str, Any]) -> list[dict[str, Any]]:
    return [row for row in race["rows"] if row["workload"] == "video" and row["engine"] != "zerostream"]


def _rate(row: dict[str, Any], key: str = "rate") -> str:
    unit = UNITS[row["workload"]]
    return f"{row[key]:,.1f}{'' if unit.startswith('×') else ' '}{unit}"


def _first(row: dict[str, Any]) -> str:
    return tables.duration(row["first_ms"]) if row["first_ms"] else tables.ABSENT


def _throughput(row: dict[str, Any]) -> str:
    return f"{row['throughput']:,.0f} {'s of audio' if row['workload'] == 'speech' else 'tokens'}"


def headline() -> str:
    def best(peers: list[dict[str, Any]]) -> str:
        found = max(peers, key=lambda row: row["rate"], default=None)
        return f"{_rate(found)} ({found['engine']})" if found else "not measured"

    race = _result("race")
    raced, rows = _speech_and_text(race), []
    for ours in (row for row in raced if row["engine"] == "zerostream"):
        peers = [row for row in raced if _course(row) == _course(ours) and row is not ours]
        rows.append([_course(ours), _rate(ours), _first(ours), best(peers)])
    video = next(row for row in _result("video")["rows"] if row["engine"] == "zerostream, all on")
    rate, first = f"{video['frames_per_second']} {UNITS['video']}", tables.duration(video["first_frames_ms"])
    rows.append(["Video 1.3B", rate, first, best(_video_peers(race))])
    many = [
        [describe(row), _throughput(row), tables.duration(row["first_ms"][1]), row["underruns"]]
        for row in _result("load")["rows"]
        if (row["format"], row["clients"]) in ((None, 64), ("mp3", 128), ("pcm", 512))
    ]
    return "\n\n".join(
        [
            f"On an {race['device']}, warm, all on, decoding included, with full-size random weights:",
            _table(["One stream", "zerostream", "First chunk", "Peer"], rows),
            _table(["Many: 1.7B over HTTP", "A second", "First chunk p95", "Ran dry"], many),
        ]
    )


def race() -> str:
    found = _result("race")
    rows = [
        [
            *(_course(row), _engine(row), _rate(row), _first(row), f"{row['memory_gb']:.1f} GB"),
            f"{row['rate'] / row['floor']:.0%} of {row['floor']:,.0f}" if "floor" in row else "",
        ]
        for row in _speech_and_text(found)
    ]
    by_context = [
        f"{_course(row)} runs at {rates['200']:.1f}× with 200 cached positions, and {rates['2000']:.1f}× with 2,000."
        for row in found["rows"]
        if (rates := row.get("rate_by_cached_positions"))
    ]
    table = _table(["", "Engine", "Speed", "First chunk", "Memory", "Share of the floor"], rows)
    return f"{found['device']}, torch {found['torch']}, {found['date']}.\n\n{table}\n\n" + "\n".join(by_context)


def ablations() -> str:
    parts = []
    for name, report in recorded().items():
        assert isinstance(report, Ablation)
        parts += [f"### {name.replace('-', ' ').capitalize()}", tables.provenance(report.context)]
        parts += [tables.markdown_table(table(report)) for table in (tables.effects_table, tables.arms_table)]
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
    return _table(["", "A", "B", "B against A", "Budget used"], rows)


def video() -> str:
    found = _result("video")
    keys = ("size", "decoder", "frames_per_second", "first_frames_ms", "gpu_memory_gb")
    rows = [[row["engine"], *(row[key] for key in keys)] for row in found["rows"]]
    rows += [
        [_engine(row), SIZES[0], tables.ABSENT, round(row["rate"], 1), tables.ABSENT, row["memory_gb"]]
        for row in _video_peers(_result("race"))
    ]
    header = ["", "Size", "Decoder", "Frames a second", "First frames, ms", "Memory, GB"]
    return f"{found['device']}, {found['date']}.\n\n{_table(header, rows)}"


def voices() -> str:
    found = _result("voices")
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
            _table(["Saved voice", "First audio"], firsts),
            _table(["Characters", "Audio", "Took", "Underruns", "GPU memory, first / second half"], texts),
        ]
    )


def cold_start() -> str:
    found = _result("cold_start")
    totals = ", ".join(f"{ms / 1e3:.2f} s" for ms in found["totals_ms"])
    table = _table(["Part of the median run", "ms"], list(found["parts_ms"].items()))
    return f"0.6B speech on an {found['device']}, in three workers: {totals}.\n\n{table}"


def profile() -> str:
    result = _result("profile")
    parts = (
        _table([f"{found['workload']}, {found['model']}", f"Calls a {found['step_name']}", "µs"], found["kernels"])
        for found in result["profiles"]
    )
    return "\n\n".join([f"{result['device']}.", *parts])


def under_load() -> str:
    found = _result("load")
    rows = [
        [
            describe(row),
            _throughput(row),
            " / ".join(f"{ms:,.0f}" for ms in row["first_ms"] or ()) or tables.ABSENT,
            *(row["requests"], row["underruns"], row["errors"]),
            f"{row['refused']:,}, in {row['refusal_ms'][1]:.0f} ms at p95" if row["refused"] else 0,
            f"{row['gpu_gb']} GB",
        ]
        for row in found["rows"]
    ]
    header = ["Load", "A second", "First chunk p50 / p95 / p99, ms", "Requests", "Ran dry", "Errors", "Refused", "GPU"]
    return f"{found['served']['speech']['device']}, {found['date']}.\n\n{_table(header, rows)}"


def published() -> str:
    rows = [[name, clients, rate, f"{ms:,}"] for name, points in PUBLISHED.items() for clients, rate, ms in points]
    return _table(["Published, not reproduced", "Clients", "Seconds of audio a second", "First audio p50, ms"], rows)


def profile_load() -> str:
    found = _result("profile_load")
    return f"{found['device']}. A step took {found['step_ms']} ms.\n\n" + _table(
        ["Kernel", "ms a step"], found["kernels"]
    )


def transcription() -> str:
    found = _result("transcription")
    rows = [[row["engine"], f"{row['one_ms']:.1f}", f"{row['realtime_factor']:,}"] for row in found["rows"]]
    windows = _table(["", "One window, ms", f"{found['windows']} at once, times real time"], rows)
    titles = {"minutes": "Minutes of MP3", "seconds": "To subtitles, s", "windows": "Windows"}
    titles |= {"host_mb": "Host memory, MB", "gpu_mb": "GPU memory, MB"}
    files = _table(list(titles.values()), [[f"{row[key]:,}" for key in titles] for row in found["files"]])
    alone = "" if any("vLLM" in row["engine"] for row in found["rows"]) else " vLLM was not in this run."
    return f"{found['device']} and {found['cores']} CPU cores, {found['date']}.{alone}\n\n{windows}\n\n{files}"


def transcription_accuracy() -> str:
    found = _result("transcription_accuracy")
    rows = [
        [row["engine"], f"{row['word_error_rate']:.1%}", row["stray_words"], f"{row['starts_near_truth']:.1%}"]
        for row in found["rows"]
    ]
    table = _table(["", "Word error rate", "Words where nobody speaks", "Right words that start within 0.3 s"], rows)
    about = f"{found['model']} in float32, on {found['seconds']:.0f} s with {found['words']:,} words, {found['date']}."
    either = f"{found['starts_near_either']:.1%} start within 0.3 s of the truth or of faster-whisper's"
    return f"{about}\n\n{table}\n\nOf all our words, right or wrong, {either}."


def books() -> str:
    found = _result("books")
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
    keys = [key for key in titles if first.get(key) is not None]
    table = _table([titles[key] for key in keys], [[f"{row[key]:,}" for key in keys] for row in found["books"]])
    if "total_seconds" in first:
        return f"{first['device']} and {found['cores']} CPU cores, {found['date']}.\n\n{table}"
    unmeasured = "This is generation alone: the time with encoding beside it has not been measured."
    return f"{first['device']}, {found['date']}. {unmeasured}\n\n{table}"


def diffusion() -> str:
    return diffusion_table(_result("diffusion"))


def turns() -> str:
    def wait(found: dict[str, Any]) -> str:
        return "{:,.0f} / {:,.0f}".format(*found["wait_ms"])

    rows = [
        [
            row["detection"],
            *("{early} of {recordings}".format(**row[kind]) for kind in ("whole", "hesitant")),
            wait(row["whole"]),
            "{missed} of {recordings}".format(**row["one_word"]),
            wait(row["one_word"]),
            "{turns} of {recordings}".format(**row["noises"]),
        ]
        for row in _result("turns")["rows"]
    ]
    header = [
        "",
        "Cut in: whole",
        "Cut in: hesitant",
        "Wait p50 / p95, ms",
        "One word: missed",
        "Its wait",
        "Noises taken",
    ]
    return _table(header, rows)


def conversation() -> str:
    found, keys = _result("conversation"), ("from_decision_ms", "from_speech_ms", "after_interruption_ms")
    rows = [
        [
            *(row["use"], row["calls"], row["turns"]),
            *(" / ".join(f"{ms:,.0f}" for ms in row[key] or ()) or tables.ABSENT for key in keys),
            row["ran_dry"],
        ]
        for row in found["rows"]
    ]
    header = [
        "Switches",
        "Calls",
        "Turns",
        "End of turn to sound",
        "Last word to sound",
        "Interruption to last audio",
        "Gaps",
    ]
    return f"{found['rows'][0]['device']}, {found['date']}, {found['seconds']:g} s a row. Times are p50 / p95 in ms.\n\n{_table(header, rows)}"


def soak() -> str:
    found = _result("soak")
    outcomes = [[name.capitalize(), f"{count:,}"] for name, count in found["outcomes"].items()]
    held = " to ".join(f"{found['held_bytes'][at] / 1e6:.1f}" for at in ("start", "end"))
    table = _table([f"Of {found['requests']:,} requests", ""], outcomes)
    return f"{found['device']}, {found['date']}. The GPU memory held went from {held} MB.\n\n{table}"


def soak_over_http() -> str:
    if not (FOLDER / "soak_http.json").exists():
        return "The waits have not been measured on a GPU. A test checks the replies on a CPU."
    found = _result("soak_http")
    phases = [
        [name, _counted(found[key]["replies"]), " / ".join(map(str, found[key]["wait_ms"].values()))]
        for name, key in (("By themselves", "quiet"), ("Among the trouble", "troubled"))
    ]
    return "\n\n".join(
        [
            f"{found['device']}, {found['date']}, {found['seconds']:g} s each.",
            _table([f"{found['bystanders']} bystanders", "Replies", "Wait p50 / p95 / longest, ms"], phases),
            _table(["Trouble", "Its answers"], [[name, _counted(met)] for name, met in found["trouble"].items()]),
        ]
    )


def _counted(counts: dict[str, int]) -> str:
    return "; ".join(f"{what} ({count:,})" for what, count in counts.items())


def chat() -> str:
    found = _result("chat")
    rows = [
        [
            *(row["model"], row["scene"], row["server"]),
            tables.ABSENT if row["scene"].endswith(" 1 out") else f"{row['tokens_per_second']:,.0f}",
            " / ".join(f"{ms:,.0f}" for ms in row["first_ms"] or ()) or tables.ABSENT,
            row["errors"],
        ]
        for row in sorted(found["rows"], key=lambda row: (row["model"], row["scene"]))
    ]
    header = ["Model", "Load", "Server", "Tokens a second", "First token p50 / p95, ms", "Errors"]
    return f"{found['device']}, {found['date']}, {found['seconds']:g} s a row.\n\n{_table(header, rows)}"


def tool_choice() -> str:
    found = _result("tool_choice")

    def score(needed: bool) -> str:
        right = [row["called"] == row["wanted"] for row in found["rows"] if bool(row["wanted"]) == needed]
        return f"{sum(right)} of {len(right)}"

    header = ["Model", "Called the right tool", "Called none, where none fits"]
    return _table(header, [[f"{found['model']}, {found['dtype']}", score(True), score(False)]])



def pages() -> dict[Path, str]:
    """What each generated or partly generated file should hold."""
    one_stream = (headline, race, ablations, comparisons, video, voices, cold_start, profile)
    hearing = (transcription, transcription_accuracy, turns, conversation)
    many = (under_load, published, profile_load, soak, soak_over_http, chat, tool_choice)
    sections = {
        make.__name__: make
        for make in (*one_stream, *hearing, *many, diffusion, books)
    }
    marked = re.compile(rf"<!-- ({'|'.join(sections)}) -->\n.*?<!-- /\1 -->", re.DOTALL)
    wanted = {
        path: marked.sub(
            lambda match: f"<!-- {match[1]} -->\n{sections[match[1]]()}\n<!-- /{match[1]} -->", path.read_text("utf-8")
        )
        for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
    }
    speech = recorded()["speech"]
    assert isinstance(speech, Ablation)
    drawn = {"ablation.svg": charts.effects(speech), "load.svg": chart(_result("load")["rows"])}
    return wanted | {ROOT / "docs" / "images" / name: svg + "\n" for name, svg in drawn.items()}


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content, "utf-8")
