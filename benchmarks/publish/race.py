"""The race against the peers, video, and the headline that the README takes from them."""

from __future__ import annotations

from typing import Any

from benchmarks.chat import SCENES
from benchmarks.load import describe
from benchmarks.publish.results import dated, result, table, throughput
from benchmarks.race import UNITS
from zerostream.compare import tables
from zerostream.workloads.video.config import SIZES


def _course(row: dict[str, Any]) -> str:
    size = {"seeded": "0.6B", "seeded-1.7b": "1.7B"}.get(row["model"], row["model"])
    return f"{row['workload'].capitalize()} {size}"


def _speech_and_text(race: dict[str, Any]) -> list[dict[str, Any]]:
    """Video has a table of its own, so that its rate stands once."""
    return sorted((row for row in race["rows"] if row["workload"] != "video"), key=_course)


def _video_peers(race: dict[str, Any]) -> list[dict[str, Any]]:
    return [row for row in race["rows"] if row["workload"] == "video" and row["engine"] != "zerostream"]


def _rate(row: dict[str, Any], key: str = "rate") -> str:
    unit = UNITS[row["workload"]]
    return f"{row[key]:,.1f}{'' if unit.startswith('×') else ' '}{unit}"


def _first(row: dict[str, Any]) -> str:
    return tables.duration(row["first_ms"]) if row["first_ms"] else tables.ABSENT


def _chat_beside_vllm() -> str:
    found = {(row["model"], row["server"], row["scene"]): row for row in result("chat")["rows"]}

    def cell(model: str, server: str, scene: str) -> str:
        row = found[model, server, scene]
        return tables.duration(row["first_ms"][0]) if scene.endswith(" 1 out") else f"{row['tokens_per_second']:,.0f}"

    columns = {
        "1.7B": ("seeded-1.7b", "zerostream"),
        "vLLM, 1.7B": ("seeded-1.7b", "vLLM"),
        "8B, with fp8_activations": ("seeded-8b", "zerostream with fp8_activations"),
        "vLLM, 8B": ("seeded-8b", "vLLM"),
    }
    rows = [[scene.label, *(cell(*column, scene.label) for column in columns.values())] for scene in SCENES.values()]
    return table(["Chat over HTTP, in FP8: tokens a second, or the wait for one", *columns], rows)


def headline() -> str:
    def best(peers: list[dict[str, Any]]) -> str:
        found = max(peers, key=lambda row: row["rate"], default=None)
        return f"{_rate(found)} ({found['engine']})" if found else "not measured"

    race = result("race")
    raced, rows = _speech_and_text(race), []
    for ours in (row for row in raced if row["engine"] == "zerostream"):
        peers = [row for row in raced if _course(row) == _course(ours) and row is not ours]
        rows.append(
            [_course(ours), _rate(ours), _first(ours), "vLLM, below" if ours["workload"] == "text" else best(peers)]
        )
    video = next(row for row in result("video")["rows"] if row["engine"] == "zerostream, all on")
    rate, first = f"{video['frames_per_second']} {UNITS['video']}", tables.duration(video["first_frames_ms"])
    rows.append(["Video 1.3B", rate, first, best(_video_peers(race))])
    many = [
        [describe(row), throughput(row), tables.duration(row["first_ms"][1]), row["underruns"]]
        for row in result("load")["rows"]
        if (row["format"], row["clients"]) in (("mp3", 128), ("pcm", 512))
    ]
    return "\n\n".join(
        [
            f"On an {race['device']}, warm, all on, decoding included, with full-size random weights:",
            table(["One stream", "zerostream", "First chunk", "Peer"], rows),
            table(["Many: 1.7B over HTTP", "A second", "First chunk p95", "Ran dry"], many),
            _chat_beside_vllm(),
        ]
    )


def race() -> str:
    found = result("race")
    rows = [
        [
            *(_course(row), dated(row, "engine"), _rate(row), _first(row), f"{row['memory_gb']:.1f} GB"),
            f"{row['rate'] / row['floor']:.0%} of {row['floor']:,.0f}" if "floor" in row else "",
        ]
        for row in _speech_and_text(found)
    ]
    by_context = [
        f"{_course(row)} runs at {rates['200']:.1f}× with 200 cached positions, and {rates['2000']:.1f}× with 2,000."
        for row in found["rows"]
        if (rates := row.get("rate_by_cached_positions"))
    ]
    shown = table(["", "Engine", "Speed", "First chunk", "Memory", "Share of the floor"], rows)
    return f"{found['device']}, torch {found['torch']}, {found['date']}.\n\n{shown}\n\n" + "\n".join(by_context)


def video() -> str:
    found = result("video")
    keys = ("size", "decoder", "frames_per_second", "first_frames_ms", "gpu_memory_gb")
    rows = [[row["engine"], *(row[key] for key in keys)] for row in found["rows"]]
    rows += [
        [dated(row, "engine"), SIZES[0], tables.ABSENT, round(row["rate"], 1), tables.ABSENT, row["memory_gb"]]
        for row in _video_peers(result("race"))
    ]
    header = ["", "Size", "Decoder", "Frames a second", "First frames, ms", "Memory, GB"]
    return f"{found['device']}, {found['date']}.\n\n{table(header, rows)}"


SECTIONS = (headline, race, video)
