"""An environment for the voice frameworks, whose pins clash with ours. It is built once, in the user's cache."""

import hashlib
import os
import subprocess
import sys
import venv
from importlib.metadata import distributions
from pathlib import Path

from filelock import FileLock
from packaging.requirements import Requirement

PIPECAT = "pipecat-ai==1.19.0"
LIVEKIT = ["livekit-plugins-openai==1.8.9", "livekit-plugins-elevenlabs==1.8.9"]
OTHERS = [*LIVEKIT, "openai-agents==0.30.0", "httpx[http2]", "sentencex"]
# Not every index has Pipecat's resampler, or the release of sentencex that it pins. Neither touches the wire.
LEFT_OUT = {"pipecat-resampler", "sentencex"}


def clients_python():
    name = hashlib.sha256(repr([sys.version, PIPECAT, OTHERS]).encode()).hexdigest()[:12]
    folder = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "zerostream" / "clients" / name
    python, done = folder / "bin" / "python", folder / "done"

    def install(*arguments):
        subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", *arguments], check=True)

    with FileLock(f"{folder}.lock"):  # or a second worker would clear the folder under the first
        if done.exists():
            return python
        venv.create(folder, clear=True, symlinks=True)
        install("--no-compile", "--no-deps", PIPECAT)
        (pipecat,) = distributions(name="pipecat-ai", path=[str(path) for path in folder.glob("lib/*/site-packages")])
        needs = [need for need in pipecat.requires if "extra ==" not in need and Requirement(need).name not in LEFT_OUT]
        install("--no-compile", "--no-warn-conflicts", *needs, *OTHERS)
        done.touch()
    return python


def smart_turn_folder():
    """Pipecat's wheel has Smart Turn's weights."""
    return next(clients_python().parents[1].glob("lib/*/site-packages/pipecat/audio/turn/smart_turn/data"))
