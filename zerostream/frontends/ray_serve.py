"""The HTTP routes on many GPUs: Ray Serve keeps a replica on each, and routes between them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from unittest import mock

from zerostream.core.errors import RequestError, RunError
from zerostream.frontends.http import Api, Settings, server
from zerostream.serving.service import Service

NAME = "zerostream"
MAX_CALLS = 4096
"""For each replica. It is more than one admits, so that overload gets its 429 and does not wait in Ray's queue."""


def run(
    make_service: Callable[[], Service],
    settings: Settings,
    replicas: int,
    address: str | None = None,
    host: str | None = None,
    port: int | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C, on the cluster at `address`, or on one of this machine alone."""
    if replicas < 1:
        raise RequestError("There must be at least one replica.")
    host, port = host or server.HOST, server.PORT if port is None else port
    if not (address and port):  # a cluster may be elsewhere, or have its proxy on the port already
        with server.listen(host, port) as listener:  # Ray cannot be asked which port it took
            host, port = listener.getsockname()[:2]
    ray = _connect(address)
    from ray import serve

    def build() -> Api:
        api = Api(make_service(), settings, replica=serve.get_replica_context().replica_id.unique_id)
        server.log_requests()
        api.spread()
        api.warm()  # Ray sends nothing to a replica until this returns
        return api

    try:
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if 0 < gpus < replicas and not address:
            raise RequestError(f"Each replica needs a GPU of its own, and this machine has {gpus}.")
        deployment = serve.deployment(
            name=NAME,
            num_replicas=replicas,
            max_ongoing_requests=MAX_CALLS,
            max_constructor_retry_count=2,
            graceful_shutdown_timeout_s=settings.drain_seconds,
            ray_actor_options={"num_gpus": 1 if gpus else 0, "num_cpus": 0},
            logging_config={"enable_access_log": False},
        )(serve.ingress(build)())
        serve.start(http_options={"host": host, "port": port})
        with suppress(KeyboardInterrupt), server.on_sigterm(lambda: None):
            try:
                serve.run(deployment.bind(), name=NAME)
            except RuntimeError as error:
                raise RunError(f"The replicas did not start: {str(error).strip().splitlines()[-1]}") from error
            server.announce(host, port)
            threading.Event().wait()
        serve.delete(NAME)  # which waits for the replicas' running streams
        if address and not serve.status().applications:
            serve.shutdown()  # or its proxies would keep the port
    finally:
        ray.shutdown()


def _connect(address: str | None) -> Any:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or the lines of different requests would be merged
    if not address:
        # Despite its name it holds on Linux too, and keeps Ray's own ports, which have no API key, on loopback.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    try:
        import ray
        import ray.serve
    except ImportError as error:
        raise RequestError('Replicas need Ray Serve: run pip install ".[ray]" in the clone.') from error
    # Ray's dashboard process calls the clouds' metadata addresses, even with it and the usage statistics turned off.
    with mock.patch("ray._private.node.Node.start_api_server"):
        try:
            ray.init(address or "local", include_dashboard=None if address else False)
        except ConnectionError as error:
            raise RequestError(f"There is no Ray cluster at {address}.") from error
    return ray
