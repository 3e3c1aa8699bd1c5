"""Reading a committed result, and the forms in which its figures are shown."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from zerostream.compare import tables
from zerostream.compare.recorded import FOLDER


def result(name: str) -> Any:
    return json.loads((FOLDER / f"{name}.json").read_text())


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return tables.markdown_table(tables.Table("", header, [[str(cell) for cell in row] for row in rows]))


def dated(row: dict[str, Any], key: str) -> str:
    """A row that was kept from another run says from when."""
    return f"{row[key]}, on {row['date']}" if "date" in row else str(row[key])


def throughput(row: dict[str, Any]) -> str:
    return f"{row['throughput']:,.0f} {'s of audio' if row['workload'] == 'speech' else 'tokens'}"


def percentiles(ms: Sequence[float] | None) -> str:
    return " / ".join(f"{each:,.0f}" for each in ms or ()) or tables.ABSENT
