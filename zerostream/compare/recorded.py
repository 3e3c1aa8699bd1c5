"""The committed results, which the page shows at no cost in quota."""

from __future__ import annotations

from pathlib import Path

from zerostream.compare.report import Ablation, Comparison, load

_PACKAGE = Path(__file__).parents[1]
# A wheel carries a copy inside the package.
FOLDER = _PACKAGE / "results" if (_PACKAGE / "results").is_dir() else _PACKAGE.parent / "benchmarks" / "results"


def recorded(kind: str = "ablation") -> dict[str, Comparison | Ablation]:
    """By name, such as `speech`."""
    return {path.stem.removeprefix(f"{kind}-"): load(path) for path in sorted(FOLDER.glob(f"{kind}-*.json"))}
