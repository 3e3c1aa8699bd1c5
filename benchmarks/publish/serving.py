"""Many callers at once, over HTTP."""

from __future__ import annotations

from benchmarks.load import describe
from benchmarks.load_chart import PUBLISHED
from benchmarks.publish.results import percentiles, result, table, throughput
from benchmarks.soak_http import overruns, wrong_answers
from zerostream.compare import tables


def under_load() -> str:
    found = result("load")
    rows = [
        [
            describe(row),
            throughput(row),
            percentiles(row["first_ms"]),
            *(row["requests"], row["underruns"], row["errors"]),
            f"{row['refused']:,}, in {row['refusal_ms'][1]:.0f} ms at p95" if row["refused"] else 0,
            f"{row['gpu_gb']} GB",
        ]
        for row in found["rows"]
    ]
    header = ["Load", "A second", "First chunk p50 / p95 / p99, ms", "Requests", "Ran dry", "Errors", "Refused", "GPU"]
    about = f"{found['served']['speech']['device']}, {found['date']}, {found['seconds']:g} s a row."
    return f"{about}\n\n{table(header, rows)}"


def published() -> str:
    rows = [[name, clients, rate, f"{ms:,}"] for name, points in PUBLISHED.items() for clients, rate, ms in points]
    return table(["Published, not reproduced", "Clients", "Seconds of audio a second", "First audio p50, ms"], rows)


def profile_load() -> str:
    found = result("profile_load")
    return f"{found['device']}. A step took {found['step_ms']} ms.\n\n" + table(
        ["Kernel", "ms a step"], found["kernels"]
    )


def first_byte() -> str:
    found = result("first_byte")
    medians = f"{found['python_ms']:.1f} ms in Python and {found['http_ms']:.1f} ms over HTTP"
    return f"On an {found['device']}, with the 1.7B model on random weights and no page, the medians are\n{medians}."


def soak() -> str:
    found = result("soak")
    outcomes = [[name.capitalize(), f"{count:,}"] for name, count in found["outcomes"].items()]
    held = " to ".join(f"{found['held_bytes'][at] / 1e6:.1f}" for at in ("start", "end"))
    shown = table([f"Of {found['requests']:,} requests", ""], outcomes)
    return f"{found['device']}, {found['date']}. The GPU memory held went from {held} MB.\n\n{shown}"


def soak_over_http() -> str:
    found = result("soak_http")
    phases = [
        [name, _counted(found[key]["replies"]), " / ".join(map(str, found[key]["wait_ms"].values()))]
        for name, key in (("By themselves", "quiet"), ("Among the trouble", "troubled"))
    ]
    faults = [*wrong_answers(found), *(f"{key} is {ms:.1f} ms over its limit" for key, ms in overruns(found).items())]
    verdict = f"It fails: {', '.join(faults)}." if faults else "It passes."
    return "\n\n".join(
        [
            f"{found['device']}, {found['date']}, {found['seconds']:g} s each. {verdict}",
            table([f"{found['bystanders']} bystanders", "Replies", "Wait p50 / p95 / longest, ms"], phases),
            table(["Trouble", "Its answers"], [[name, _counted(met)] for name, met in found["trouble"].items()]),
        ]
    )


def _counted(counts: dict[str, int]) -> str:
    return "; ".join(f"{what} ({count:,})" for what, count in counts.items())


def chat() -> str:
    found = result("chat")
    rows = [
        [
            *(row["model"], row["scene"], row["server"]),
            tables.ABSENT if row["scene"].endswith(" 1 out") else f"{row['tokens_per_second']:,.0f}",
            percentiles(row["first_ms"]),
            row["errors"],
        ]
        for row in sorted(found["rows"], key=lambda row: (row["model"], row["scene"]))
    ]
    header = ["Model", "Load", "Server", "Tokens a second", "First token p50 / p95, ms", "Errors"]
    return f"{found['device']}, {found['date']}, {found['seconds']:g} s a row.\n\n{table(header, rows)}"


def tool_choice() -> str:
    found = result("tool_choice")

    def score(needed: bool) -> str:
        right = [row["called"] == row["wanted"] for row in found["rows"] if bool(row["wanted"]) == needed]
        return f"{sum(right)} of {len(right)}"

    header = ["Model", "Called the right tool", "Called none, where none fits"]
    return table(header, [[f"{found['model']}, {found['dtype']}", score(True), score(False)]])


SECTIONS = (under_load, published, profile_load, first_byte, soak, soak_over_http, chat, tool_choice)
