"""A session's prompts: those that it was given at the start, and those that it is sent while it plays."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from zerostream.workloads.video.config import FPS, frames_in
from zerostream.workloads.video.request import Cue


class Timeline:
    def __init__(self, cues: Iterable[Cue]) -> None:
        self.cues = {cue.block: cue for cue in cues}
        self._next = 1
        self._steered: set[int] = set()
        self._replaced: list[str] = []

    def begin(self, block: int) -> Cue | None:
        """The cue, if any, of the block that is about to be made. It can no longer change."""
        self._next = block + 1
        return self.cues.get(block)

    def cuts_at(self, block: int) -> bool:
        return block in self.cues and self.cues[block].cut

    def steer(self, cue: Cue) -> None:
        """At the first block that has not begun. Of several prompts for one block the last counts, and any cut."""
        if self._next in self.cues:
            self._replaced.append(self.cues[self._next].prompt)
        self.cues[self._next] = replace(cue, block=self._next, cut=cue.cut or self.cuts_at(self._next))
        self._steered.add(self._next)

    def steered(self, block: int) -> Cue | None:
        return self.cues[block] if block in self._steered else None

    def unused(self, blocks: int) -> list[str]:
        """A note for each prompt that steering has kept out of the first `blocks`."""
        late = (self.cues[block].prompt for block in sorted(self._steered) if block >= blocks)
        return [
            *(
                f"The prompt “{prompt}” was replaced by a later one before its block began."
                for prompt in self._replaced
            ),
            *(f"The prompt “{prompt}” came too late: no block was left to begin with it." for prompt in late),
        ]

    def written(self, blocks: int) -> str:
        """As the `timeline` that makes the first `blocks` again."""
        later = (self.cues[block] for block in sorted(self.cues) if 0 < block < blocks)
        return "\n".join(f"{frames_in(cue.block) / FPS}{' cut' * cue.cut}: {cue.prompt}" for cue in later)
