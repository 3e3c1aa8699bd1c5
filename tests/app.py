"""Start the real app as a process of its own."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager

from tests.helpers import ROOT


@contextmanager
def serving(arguments, folder, cwd=ROOT, **environment):
    """Yields the URL. The process's output is in `folder / "log"`."""
    log = folder / "log"
    settings = {"PYTHONUNBUFFERED": "1", "GRADIO_TEMP_DIR": str(folder / "gradio"), **environment}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=cwd, env={**os.environ, **settings}, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 500
        while not (match := re.search(r"local URL:\s+(http://127\.0\.0\.1:\d+)", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield match[1]
    finally:
        process.kill()
        process.wait()
