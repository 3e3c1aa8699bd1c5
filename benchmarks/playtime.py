"""How much sound a reply's bytes hold so far, read from their framing. Decoding would take the cores that are timed."""

from __future__ import annotations

from collections.abc import Callable

RATE = 24_000
FORMATS = ("pcm", "mp3", "opus", "aac", "flac", "wav")


def playtime(format: str) -> Callable[[bytes], float]:
    """Gives a function that takes each piece, and returns the seconds in all of them. A piece has whole frames."""
    size = samples = 0
    opening = b""

    def add(piece: bytes) -> float:
        nonlocal size, samples, opening
        size += len(piece)
        if format == "aac":
            at = 0
            while at < len(piece):
                at, samples = at + (int.from_bytes(piece[at + 3 : at + 6]) >> 5 & 0x1FFF), samples + 1024
        elif format == "opus":  # a page gives the samples so far, at 48 kHz
            at = 0
            while at < len(piece):
                samples, segments = int.from_bytes(piece[at + 6 : at + 14], "little") // 2, piece[at + 26]
                at += 27 + segments + sum(piece[at + 27 : at + 27 + segments])
        elif format == "flac":  # every frame but the last opens alike, and has the size that the stream's header gives
            opening = opening if len(opening) >= 64 else (opening + piece)[:1000]
            if (first := opening.find(b"\xff\xf8", 42)) > 0:
                samples += piece.count(opening[first : first + 4]) * int.from_bytes(opening[10:12])
        else:
            samples = {"pcm": size // 2, "wav": max(0, size - 44) // 2, "mp3": size * 3}[format]  # 64 kbit/s
        return samples / RATE

    return add
