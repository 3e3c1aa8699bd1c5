"""The five switches."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import product


@dataclass(frozen=True)
class Options:
    """Which optimisations a run asks for. What it got is in its `Tally`."""

    aoti: bool = False
    fp8: bool = False
    fusion: bool = False
    steady_graph: bool = False
    predictor_graph: bool = False

    @classmethod
    def parse(cls, names: str | Iterable[str]) -> Options:
        """Read `all`, `none`, `NAME,NAME`, or a list of names."""
        listed = names.split(",") if isinstance(names, str) else names
        chosen = {str(name).strip().lower() for name in listed} - {""}
        if chosen == {"all"}:
            chosen = set(SWITCHES)
        if chosen == {"none"}:
            chosen = set()
        if unknown := sorted(chosen - set(SWITCHES)):
            raise ValueError(f"Unknown switch {unknown[0]!r}: use all, none, or any of {', '.join(SWITCHES)}.")
        return cls(**dict.fromkeys(chosen, True))

    @classmethod
    def combinations(cls, names: Iterable[str] | None = None) -> list[Options]:
        """Every subset of `names` (by default all five), from all off to all on."""
        names = list(SWITCHES if names is None else names)
        return [cls(**dict(zip(names, on, strict=True))) for on in product((False, True), repeat=len(names))]

    @property
    def names(self) -> list[str]:
        return [name for name in SWITCHES if getattr(self, name)]

    def __str__(self) -> str:
        return "all" if len(self.names) == len(SWITCHES) else ",".join(self.names) or "none"


SWITCHES = tuple(field.name for field in fields(Options))
