"""Decoding a long recording in a process of its own.

A thread would take the interpreter from the scheduler twice for every frame, 270,000 times in an hour of MP3. A process
also waits by itself when its pipe is full, stops costing anything once it is killed, and may crash alone.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import numpy as np

from zerostream.core.errors import RequestError, RunError
from zerostream.media.recordings import Losses, Recording, Samples

AHEAD_BYTES = 2**20
"""What the pipe holds, where that can be set: about a block, so that the two ends work at the same time."""


def decoded_apart(recording: Recording, rate: int, losses: Losses) -> Generator[Samples, None, None]:
    """`recording.blocks`. Closing the generator ends the process."""
    places = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    environment = {**os.environ, "PYTHONPATH": places, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    # In a session of its own, Ctrl-C does not reach it. It ends when its reader does.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True) as process:
        assert process.stdin is not None and process.stdout is not None  # noqa: PT018
        try:
            with suppress(ImportError, AttributeError, OSError):
                import fcntl

                fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, AHEAD_BYTES)
            with process.stdin:
                pickle.dump((recording, rate), process.stdin)
            while isinstance(message := pickle.load(process.stdout), np.ndarray):
                yield message
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise RunError("The process that was decoding the recording has stopped.") from error
        finally:
            process.kill()
    if isinstance(message, RequestError):
        raise message
    vars(losses).update(vars(message))


def _main() -> None:
    (recording, rate), losses, out = pickle.load(sys.stdin.buffer), Losses(), sys.stdout.buffer
    try:
        for block in recording.blocks(rate, losses):
            pickle.dump(block, out, pickle.HIGHEST_PROTOCOL)
            out.flush()
        pickle.dump(losses, out)
    except RequestError as error:
        pickle.dump(error, out)
    out.flush()


if __name__ == "__main__":
    with suppress(BrokenPipeError, EOFError):
        _main()
    os._exit(0)  # without a second try at a pipe that has closed
