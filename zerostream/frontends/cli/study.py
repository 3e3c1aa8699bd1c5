"""The commands that measure: compare, ablate and report."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from optim.measure.budget import DEFAULT_SECONDS
from zerostream.compare import Ablate, Ablation, Compare, Comparison, Outputs, report
from zerostream.compare.jobs import ALL, applicable
from zerostream.compare.tables import markdown
from zerostream.core.spec import WorkloadSpec
from zerostream.frontends.cli.files import write
from zerostream.frontends.cli.flags import SET_HELP, Add, switches, use_flag, workload_command
from zerostream.frontends.cli.running import prepare, results
from zerostream.workloads.paths import has_paths
from zerostream.workloads.registry import WORKLOADS

EXHAUSTIVE_SECONDS = 180.0


def add_commands(add: Add) -> None:
    comparisons = add("compare", "time two sets of switches against each other").add_subparsers(required=True)
    ablations = add("ablate", "measure what each switch is worth").add_subparsers(required=True)
    for name, spec in WORKLOADS.items():
        command = workload_command(add, name, f"compare on {name}", comparisons)
        command.set_defaults(run=compare)
        command.add_argument("--a", type=switches, default="none", metavar="SET", help=f"{SET_HELP} (default: none)")
        command.add_argument("--b", type=switches, default="all", metavar="SET", help="likewise (default: all)")
        if spec.file:
            command.add_argument(
                "--out", type=Path, metavar=spec.file, help="also write both outputs, as F.a.* and F.b.*"
            )
        if purpose := getattr(type(spec).create, "intelligibility", None):
            command.add_argument("--intelligibility", action="store_true", help=purpose)
        _study_flags(command, spec, f"{DEFAULT_SECONDS:g}")
        command = workload_command(add, name, f"ablate on {name}", ablations)
        command.set_defaults(run=ablate)
        command.add_argument("--all", action="store_true", help="measure every combination")
        use_flag(command, default="all")
        _study_flags(command, spec, f"{DEFAULT_SECONDS:g}, or {EXHAUSTIVE_SECONDS:g} with --all")

    command = add("report", "print a saved report as Markdown")
    command.add_argument("file", type=Path, metavar="F.json")
    command.set_defaults(run=show_report)


def _study_flags(parser: ArgumentParser, spec: WorkloadSpec, default: str) -> None:
    parser.set_defaults(streams=1)
    if has_paths(getattr(type(spec).create, "parameters", None)):
        parser.add_argument("--streams", type=int, default=1, metavar="N", help="time this many at once, in a batch")
    parser.add_argument("--budget", type=float, metavar="SECONDS", help=f"time to fit into (default: {default})")
    parser.add_argument("--report", type=Path, metavar="F.json", help="also save the report")
    parser.add_argument("--json", action="store_true", help="print the report as JSON, not Markdown")


def compare(args: Namespace) -> None:
    workload, request = prepare(args)
    budget = DEFAULT_SECONDS if args.budget is None else args.budget
    job = Compare(args.workload, request, args.a, args.b, budget, getattr(args, "intelligibility", False), args.streams)
    for event in results(workload, job, args):
        if not isinstance(event, Outputs):
            _publish(event, args)
        elif args.out:
            write(args.out.with_suffix(f".a{args.out.suffix}"), event.a)
            write(args.out.with_suffix(f".b{args.out.suffix}"), event.b)


def ablate(args: Namespace) -> None:
    workload, request = prepare(args)
    usual = EXHAUSTIVE_SECONDS if args.all else DEFAULT_SECONDS
    chosen = applicable(args.use or ALL, workload)
    job = Ablate(args.workload, request, chosen, args.all, usual if args.budget is None else args.budget, args.streams)
    *_, final = results(workload, job, args)
    _publish(final, args)


def show_report(args: Namespace) -> None:
    print(markdown(report.load(args.file)), end="")


def _publish(result: Comparison | Ablation, args: Namespace) -> None:
    print(result.dumps() if args.json else markdown(result), end="")
    if args.report:
        write(args.report, result.dumps())
