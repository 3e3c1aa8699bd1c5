"""`app.py` as ZeroGPU runs it: the real `spaces` package, forked workers and all, against the scheduler double."""

import os
import signal
from contextlib import contextmanager, suppress

from tests.app import serving
from tests.space.scheduler import Scheduler


@contextmanager
def zero_gpu(folder, on_gpu, **environment):
    """Yields the app's URL and its scheduler."""
    scheduler = Scheduler()
    settings = {
        "SPACES_ZERO_GPU": "true",
        "SPACES_ZERO_DEVICE_API_URL": scheduler.url,
        # `spaces` deletes what these two name.
        "ZEROGPU_OFFLOAD_DIR": str(folder / "offload"),
        "ZEROGPU_MMAP_AUTOPRUNE_PATTERN": str(folder / "prune" / "*"),
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
        "HF_HUB_OFFLINE": "1",
    }
    try:
        with serving(["app.py"] if on_gpu else ["-m", "tests.space.cpu_app"], folder, **settings, **environment) as url:
            yield url, scheduler
    finally:
        for pid in scheduler.workers:  # `spaces` leaves that to the platform
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        scheduler.shutdown()
