"""Transcription and conversation."""

from __future__ import annotations

from typing import Any

from benchmarks.publish.results import percentiles, result, table


def transcription() -> str:
    found = result("transcription")
    rows = [[row["engine"], f"{row['one_ms']:.1f}", f"{row['realtime_factor']:,}"] for row in found["rows"]]
    windows = table(["", "One window, ms", f"{found['windows']} at once, times real time"], rows)
    titles = {"minutes": "Minutes of MP3", "seconds": "To subtitles, s", "windows": "Windows"}
    titles |= {"host_mb": "Host memory, MB", "gpu_mb": "GPU memory, MB"}
    files = table(list(titles.values()), [[f"{row[key]:,}" for key in titles] for row in found["files"]])
    alone = "" if any("vLLM" in row["engine"] for row in found["rows"]) else " vLLM was not in this run."
    return f"{found['device']} and {found['cores']} CPU cores, {found['date']}.{alone}\n\n{windows}\n\n{files}"


def _excess(run: dict[str, Any]) -> str:
    low, high = (100 * each for each in run["excess_interval"])
    return f"{100 * run['excess_over_defaults']:+.1f} points ({low:+.1f} to {high:+.1f})"


def accuracy_by_model() -> str:
    rows = []
    for found in (result(f"transcription_accuracy{size}") for size in ("_turbo", "_small")):
        theirs, ours = found["rows"]
        rates = (f"{row['word_error_rate']:.1%}" for row in (ours, theirs))
        strays = f"{ours['stray_words']} and {theirs['stray_words']}"
        rows.append([found["model"], *rates, _excess(found), strays, f"{found['starts_near_either']:.1%}"])
    header = ["", "Our word error rate", "faster-whisper's", "Difference", "Words where nobody speaks"]
    return table([*header, "Our words that start within 0.3 s of the truth or of its"], rows)


def transcription_accuracy() -> str:
    found = result("transcription_accuracy")
    rows = [
        [
            *(row["engine"], f"{row['word_error_rate']:.1%}", row["stray_words"], f"{row['starts_near_truth']:.1%}"),
            f"{tuned['word_error_rate']:.1%}",
        ]
        for row, tuned in zip(found["rows"], found["tuning"]["rows"], strict=True)
    ]
    header = ["", "Word error rate", "Words where nobody speaks", "Right words that start within 0.3 s"]
    either = f"{found['starts_near_either']:.1%} start within 0.3 s of the truth or of faster-whisper's"
    return (
        f"{found['model']} in float32, on {found['seconds']:.0f} s with {found['words']:,} words, {found['date']}.\n\n"
        f"{table([*header, 'Word error rate, tuning'], rows)}\n\n"
        f"Of all our words, right or wrong, {either}.\nOur error rate less that of its defaults is {_excess(found)}, "
        f"and on the tuning recording {_excess(found['tuning'])}."
    )


def turns() -> str:
    rows = [
        [
            row["detection"],
            *("{early} of {recordings}".format(**row[kind]) for kind in ("whole", "hesitant")),
            percentiles(row["whole"]["wait_ms"]),
            "{missed} of {recordings}".format(**row["one_word"]),
            percentiles(row["one_word"]["wait_ms"]),
            "{turns} of {recordings}".format(**row["noises"]),
        ]
        for row in result("turns")["rows"]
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
    return table(header, rows)


def conversation() -> str:
    found, keys = result("conversation"), ("from_decision_ms", "from_speech_ms", "after_interruption_ms")
    rows = [
        [
            *(row["use"], row["calls"], row["turns"]),
            *(percentiles(row[key]) for key in keys),
            row["ran_dry"],
        ]
        for row in sorted(found["rows"], key=lambda row: row["calls"])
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
    about = f"{found['rows'][0]['device']}, {found['date']}, {found['seconds']:g} s a row"
    return f"{about}. Times are p50 / p95 in ms.\n\n{table(header, rows)}"


SECTIONS = (transcription, accuracy_by_model, transcription_accuracy, turns, conversation)
