"""What the commands that run a model share. Results go to standard output, and progress to standard error."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from zerostream.core.events import Status
from zerostream.core.progress import say
from zerostream.core.requests import Request
from zerostream.core.workload import Workload
from zerostream.frontends.cli.files import arms, check_files
from zerostream.frontends.cli.files import write as write
from zerostream.serving.jobs import Job
from zerostream.serving.packages import open_store
from zerostream.serving.service import Service
from zerostream.workloads.registry import WORKLOADS


def prepare(args: Namespace) -> tuple[Workload, Request]:
    """Check everything that can be checked before the weights are read."""
    check_files(args, arms(args.out) if args.command == "compare" else None)
    spec = WORKLOADS[args.workload]
    workload = spec.open(args.model)
    return workload, spec.request(workload, args)


def results(workload: Workload, job: Job, args: Namespace) -> Iterator[Any]:
    """The job's results. Its progress is printed, each line once."""
    workload.load()
    said = set()
    with closing(Service({job.workload: workload}, args.dtype, open_store()).run(job)) as events:
        for event in events:
            if not isinstance(event, Status):
                yield event
            elif event.message not in said:
                said.add(event.message)
                say(event.message)
