"""The five switches; `int8`, which can take the place of `fp8`; and the opt-ins that are no part of `all`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product


@dataclass(frozen=True)
class Options:
    """Which optimisations a run asks for. What it got is in its `Tally`."""

    aoti: bool = False
    fp8: bool = False
    fusion: bool = False
    steady_graph: bool = False
    predictor_graph: bool = False
    int8: bool = False
    fp8_attention: bool = False
    fp8_activations: bool = False

    def __post_init__(self) -> None:
        if self.fp8 and self.int8:
            raise ValueError("fp8 and int8 are two formats for the same weights: choose one.")

    @classmethod
    def parse(cls, names: str | Iterable[str]) -> Options:
        """Read `all`, `none`, `NAME,NAME`, or a list of names."""
        listed = names.split(",") if isinstance(names, str) else names
        chosen = {str(name).strip().lower() for name in listed} - {""}
        if chosen - EXTRAS.keys() == {"all"}:
            chosen = chosen - {"all"} | set(SWITCHES)
        if chosen == {"none"}:
            chosen = set()
        if chosen >= {"all", "int8"}:
            raise ValueError(f"all includes fp8, so it cannot have int8 too: use {','.join(ALL_WITH_INT8)}.")
        if unknown := sorted(chosen - {*CHOICES, *EXTRAS}):
            raise ValueError(
                f"Unknown switch {unknown[0]!r}: use all, none, or any of {', '.join([*CHOICES, *EXTRAS])}."
            )
        return cls(**dict.fromkeys(chosen, True))

    @classmethod
    def combinations(cls, names: Iterable[str] | None = None) -> list[Options]:
        """Every subset of `names` (by default all five), from all off to all on."""
        names = list(SWITCHES if names is None else names)
        return [cls(**dict(zip(names, on, strict=True))) for on in product((False, True), repeat=len(names))]

    @property
    def names(self) -> list[str]:
        return [name for name in (*CHOICES, *EXTRAS) if getattr(self, name)]

    def __str__(self) -> str:
        return ",".join(self.names).replace(",".join(SWITCHES), "all") or "none"


SWITCHES = ("aoti", "fp8", "fusion", "steady_graph", "predictor_graph")
"""What `all` means."""
CHOICES = ("aoti", "fp8", "int8", "fusion", "steady_graph", "predictor_graph")
"""The names that `use` takes for any model."""
EXTRAS = {
    "fp8_attention": "does not apply: only video and diffusion transformers have it",
    "fp8_activations": "does not apply: only chat has it",
}
"""Those that only some take, each with the reason that the rest give."""
ALL_WITH_INT8 = tuple(name for name in CHOICES if name != "fp8")
