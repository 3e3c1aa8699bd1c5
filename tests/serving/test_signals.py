"""A GPU's libraries put the signals' handlers back with SA_RESTART. A waiting main thread must still hear them."""

import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and fork")

PROGRAM = """
import signal, sys, threading, time
from zerostream.core.handle import Handle

def restart_waits():
    for kind in (signal.SIGINT, signal.SIGTERM):
        signal.siginterrupt(kind, False)
    print("waiting", flush=True)

if sys.argv[1] == "server":
    from zerostream.serving.front_process import run_in_front
    from zerostream.serving.service import Service

    threading.Timer(0.5, restart_waits).start()
    run_in_front(Service({}), lambda service: time.sleep(100))
else:
    threading.Timer(0.5, restart_waits).start()
    try:
        Handle().get()
    except KeyboardInterrupt:
        pass
"""


@pytest.mark.parametrize(
    ("waiter", "kind"), [("server", signal.SIGTERM), ("server", signal.SIGINT), ("reader", signal.SIGINT)]
)
def test_a_signal_ends_the_wait(waiter, kind):
    with subprocess.Popen([sys.executable, "-c", PROGRAM, waiter], cwd=ROOT, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"waiting\n"
            process.send_signal(kind)
            assert process.wait(30) == 0
        finally:
            process.kill()
