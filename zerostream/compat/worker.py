"""The service of release 14a8ce5."""

from __future__ import annotations

from collections.abc import Mapping

from optim import Store
from zerostream.core.workload import Workload
from zerostream.serving.service import Service


class Worker(Service):
    """A service that refuses nobody."""

    def __init__(self, workloads: Mapping[str, Workload], dtype: str | None = None, store: Store | None = None) -> None:
        super().__init__(workloads, dtype, store, queue=None)
