"""Voice activity detection with Silero's trained model, on the CPU.

A stream has a `VoiceDetector`, which gives each 32 ms frame's probability of speech, and an `Endpointer`, which makes
starts and ends of those. Both take a stream in pieces of any size, be it a frame of a call or minutes of a file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn

from zerostream.core.errors import CheckpointError
from zerostream.media.recordings import Samples

SAMPLE_RATE, FRAME, CONTEXT = 16_000, 512, 64
"""A frame is heard with the samples of `CONTEXT` before it."""
FRAME_SECONDS = FRAME / SAMPLE_RATE
AT_ONCE = 512
"""Frames. Their working memory then stays in a core's cache."""
WIDTH = 128


class Silero(nn.Module):
    """Four spectra of each frame go through four convolutions, and only the LSTM looks from one frame to the next."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.window, self.layers, spectra = torch.hann_window(256), [], 4
        for number, stride in enumerate((1, 2, 2, 1), 1):
            # On so few positions a convolution is quickest as one matrix, which is its response to each input.
            kernel, bias = weights[f"conv{number}.weight"], weights[f"conv{number}.bias"]
            inputs = torch.eye(spectra * kernel.shape[1]).view(-1, spectra, kernel.shape[1]).mT
            responses = F.conv1d(inputs, kernel, None, stride, 1).mT
            spectra = responses.shape[1]
            self.layers.append((responses.flatten(1).contiguous(), bias.repeat(spectra)))
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True, device="meta")
        cell = {f"{name.removeprefix('lstm_cell.')}_l0": each for name, each in weights.items() if "lstm" in name}
        self.lstm.load_state_dict(cell, assign=True)
        self.head, self.bias = weights["final_conv.weight"].flatten(), weights["final_conv.bias"]

    def forward(self, samples: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Probabilities [streams, frames] for `samples` [streams, CONTEXT + frames * FRAME], and the next `state`."""
        frames = samples.unfold(1, CONTEXT + FRAME, FRAME)
        spectra = torch.fft.rfft(F.pad(frames, (0, 64), "reflect").unfold(2, 256, 128) * self.window)
        x = (spectra.real.square() + spectra.imag.square()).sqrt_().flatten(2).flatten(0, 1)
        for matrix, bias in self.layers:
            x = torch.addmm(bias, x, matrix).relu_()
        x, after = self.lstm(x.view(len(samples), -1, WIDTH), tuple(state.transpose(0, 1).contiguous().split(1)))
        return (x.relu() @ self.head + self.bias).sigmoid(), torch.cat(after).transpose(0, 1)


@cache
def silero() -> Silero:
    """From the package's files. Importing it would set torch to one thread for the whole process."""
    if (package := find_spec("silero_vad")) is None or package.origin is None:
        raise CheckpointError("Voice activity detection needs the silero-vad package: install it, or turn vad off.")
    return Silero(load_file(Path(package.origin).parent / "data" / "silero_vad_16k.safetensors"))


class VoiceDetector:
    """One stream's state. The model is shared, and any number of threads may each have detectors of their own."""

    def __init__(self) -> None:
        self.held, self.state = np.zeros(CONTEXT, np.float32), np.zeros((2, WIDTH), np.float32)

    def feed(self, samples: Samples) -> NDArray[np.float32]:
        """The probability of speech in each frame that mono `samples` at 16 kHz complete. The rest is kept."""
        return feed_together([self], [samples])[0]


@torch.no_grad()
def feed_together(detectors: Sequence[VoiceDetector], pieces: Sequence[Samples]) -> list[NDArray[np.float32]]:
    """`feed` each detector its piece. Those that complete the same number of frames share calls of the model."""
    held = [np.concatenate([each.held, piece], dtype=np.float32) for each, piece in zip(detectors, pieces, strict=True)]
    found, groups = [np.zeros(0, np.float32)] * len(held), defaultdict[int, list[int]](list)
    for index, samples in enumerate(held):
        groups[count := (len(samples) - CONTEXT) // FRAME].append(index)
        detectors[index].held = samples[count * FRAME :].copy()
    groups.pop(0, None)
    for count, group in groups.items():
        sound = torch.from_numpy(np.stack([held[index][: CONTEXT + count * FRAME] for index in group]))
        state, parts = torch.from_numpy(np.stack([detectors[index].state for index in group])), []
        for start in range(0, count * FRAME, size := max(1, AT_ONCE // len(group)) * FRAME):
            part, state = silero()(sound[:, start : start + CONTEXT + size], state)
            parts.append(part)
        for index, probabilities, after in zip(group, torch.cat(parts, 1).numpy(), state.numpy(), strict=True):
            found[index], detectors[index].state = probabilities, after
    return found


@dataclass(frozen=True)
class Utterance:
    """In samples from the stream's start. It has no `end` while it goes on."""

    start: int
    end: int | None = None


class Endpointer:
    """Speech starts at a frame above `threshold`, and ends where `silence_seconds` begin that stay clearly below it.

    Sound that has less than `speech_seconds` of such frames is passed over.
    """

    def __init__(self, threshold: float = 0.5, silence_seconds: float = 0.32, speech_seconds: float = 0.096) -> None:
        self.threshold, self.release = threshold, max(threshold - 0.15, threshold / 2)
        self._silence, self._shortest = (max(1, round(s / FRAME_SECONDS)) for s in (silence_seconds, speech_seconds))
        self.position = 0
        """The samples that have been judged."""
        self.start: int | None = None
        """Of the sound that is going on, even if it is not yet long enough to be speech."""
        self._quiet_from: int | None = None
        self._voiced = 0

    @property
    def speaking(self) -> bool:
        return self._voiced >= self._shortest

    def feed(self, probabilities: NDArray[np.float32]) -> list[Utterance]:
        """Each stretch of speech comes twice: as soon as it is known to have started, and when it has ended."""
        found = []
        for probability in probabilities.tolist():
            if probability >= self.threshold:
                self.start, self._quiet_from = self.position if self.start is None else self.start, None
                self._voiced += 1
                if self._voiced == self._shortest:
                    found.append(Utterance(self.start))
            elif probability < self.release and self.start is not None and self._quiet_from is None:
                self._quiet_from = self.position
            self.position += FRAME
            if self._quiet_from is not None and self.position - self._quiet_from >= self._silence * FRAME:
                found += self.end()
        return found

    def end(self) -> list[Utterance]:
        """End any speech now, as at the end of the stream."""
        end = self.position if self._quiet_from is None else self._quiet_from
        found = [Utterance(self.start, end)] if self.start is not None and self.speaking else []
        self.start, self._quiet_from, self._voiced = None, None, 0
        return found
