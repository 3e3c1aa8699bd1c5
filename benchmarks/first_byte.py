"""What HTTP adds to the first audio: `python -m benchmarks.first_byte`.

One model serves the Python API and the route in turn. The HTTP client is a process of its own, and opens a new
connection for each request. Each clock starts before the request is checked.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, Popen

import zerostream
from benchmarks.work import SENTENCE
from zerostream.frontends.http import Api, Settings, listen
from zerostream.frontends.http.server import serving
from zerostream.serving.catalogue import Catalogue
from zerostream.serving.service import Service

RESULTS = Path(__file__).parent / "results" / "first_byte.json"
SETTINGS = Settings(api_key="benchmark", voices=None)
CLIENT = """
import http.client, sys, time
for body in sys.stdin:
    start, connection = time.perf_counter(), http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
    connection.request("POST", "/v1/audio/speech", body.encode(), {"authorization": "Bearer benchmark"})
    response = connection.getresponse()
    response.read(1)
    ms = (time.perf_counter() - start) * 1e3
    print(ms, 1 + len(response.read()), flush=True)
    connection.close()
"""


@contextmanager
def port_of(service: Service, with_page: bool) -> Iterator[int]:
    with listen(None, 0) as listener:
        port = listener.getsockname()[1]
        if not with_page:
            with serving(Api(service, SETTINGS), listener):
                yield port
            return
    from zerostream.frontends import page

    catalogue = Catalogue(dict(service.workloads))
    with closing(page.launch(catalogue, service, settings=SETTINGS, server_port=port, prevent_thread_lock=True)):
        yield port


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="seeded-1.7b")
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--frames", type=int, default=16, help="the engine is still at work as the first one is sent")
    parser.add_argument("--page", action="store_true", help="serve on the Gradio app's port")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()

    model, pairs = zerostream.load("speech", args.model), []
    body = json.dumps({"input": SENTENCE, "response_format": "pcm", "seed": 0, "max_frames": args.frames})
    with (
        port_of(model.service, args.page) as port,
        Popen([sys.executable, "-c", CLIENT, str(port)], stdin=PIPE, stdout=PIPE, text=True) as client,
    ):
        assert client.stdin
        assert client.stdout
        for _ in range(2 + args.pairs):
            start = time.perf_counter()
            stream = model.stream(SENTENCE, seed=0, max_frames=args.frames)
            first = next(stream)
            direct = (time.perf_counter() - start) * 1e3
            size = sum(len(chunk.pcm()) for chunk in (first, *stream))
            print(body, file=client.stdin, flush=True)
            over_http, received = map(float, client.stdout.readline().split())
            if received != size:
                raise SystemExit(f"The route sent {received:.0f} bytes, and the Python API made {size}.")
            pairs.append((direct, over_http))

    pairs, receipt = pairs[2:], stream.receipt  # the first ones set up
    added = [over_http - direct for direct, over_http in pairs]
    result = {
        **{name: getattr(receipt, name) for name in ("model", "weights", "device", "engaged", "skipped")},
        "page": args.page,
        "uvloop": bool(find_spec("uvloop")),
        "pairs": len(pairs),
        "python_ms": round(statistics.median(direct for direct, _ in pairs), 2),
        "http_ms": round(statistics.median(over_http for _, over_http in pairs), 2),
        "added_ms": round(statistics.median(added), 2),
        "added_p95_ms": round(statistics.quantiles(added, n=20, method="inclusive")[-1], 2),
    }
    args.out.write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
