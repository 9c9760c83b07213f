"""Callboard beside other agent runtimes and a bare loop, on Linux: CPU per turn, and memory.

A turn is a prompt, 20 text deltas and a tool call, an in-process tool, and 50 more deltas.
The table goes to standard output. The exit status is 1 if any run failed.
"""

import argparse
import itertools
import resource
import subprocess
import sys
from pathlib import Path

from .chart import chart
from .environments import ROOT, file_system, machine, on_python, prepare
from .plan import PEERS, WORKLOADS
from .results import Results, figure
from .table import table
from .trial import trial


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.peers", description=__doc__)
    add = parser.add_argument
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--rounds", type=int, default=5, help="default: 5")
    add("--scale", type=float, default=1, help="multiplies A's and C's sessions, and B's turns")
    add("--timeout", type=float, help="seconds for one run; default: 180, times a scale above 1")
    add("--cache", type=Path, default=ROOT / ".peers", help="for environments and session data")
    add("--out", type=Path, help="the JSON, with the SVG beside it; default: CACHE/results.json")
    add("--installed", action="store_true", help="use this interpreter's Callboard as it is")
    add("--redraw", type=Path, metavar="JSON", help="run nothing: only draw saved results")
    options = parser.parse_args()
    if options.rounds < 1 or options.scale <= 0:
        parser.error("--rounds and --scale must be positive")
    options.cache = options.cache.resolve()
    options.out = options.redraw or options.out or options.cache / "results.json"
    options.timeout = options.timeout or 180 * max(1, options.scale)
    return options


def failed(error: Exception) -> dict[str, str]:
    said = getattr(error, "stderr", None) or b""
    return {
        "failure": "timed out" if isinstance(error, subprocess.TimeoutExpired) else "failed",
        "detail": f"{error}\n{said.decode(errors='replace')[-4000:]}".strip(),
    }


def run(options: argparse.Namespace) -> None:
    for folder in options.cache, options.out.parent:
        folder.mkdir(parents=True, exist_ok=True)
    if file_system(options.cache) in ("tmpfs", "ramfs"):
        sys.exit(f"{options.cache} is in memory, where fsync is free: give --cache a real disk")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    loads = {name: WORKLOADS[name].scaled(options.scale) for name in options.workloads}
    results = Results(machine(options.cache), loads)

    def record(peer: str, workload: str, number: int, outcome: dict) -> None:
        results.runs.append({"peer": peer, "workload": workload, "round": number, **outcome})
        results.save(options.out)
        said = outcome.get("detail") or f"{figure(outcome['cpu_ms'])} ms"
        print(f"Round {number}, {workload}, {peer}: {said}", file=sys.stderr)

    commands = {}
    for peer in options.peers:
        print(f"Preparing {peer}", file=sys.stderr)
        try:
            if options.installed and peer == "callboard":
                commands[peer], results.peers[peer] = on_python(peer, Path(sys.executable))
            else:
                commands[peer], results.peers[peer] = prepare(peer, options.cache)
        except (subprocess.SubprocessError, FileNotFoundError) as error:
            results.peers[peer] = {"version": "not installed"}
            for workload in loads:
                record(peer, workload, 1, failed(error))

    for number, workload in itertools.product(range(1, options.rounds + 1), loads):
        # Every other round runs backwards: no one is always first, and neighbours stay neighbours.
        for peer in list(commands)[:: 1 if number % 2 else -1]:
            if results.failure(peer, workload):
                continue
            try:
                figures = trial(
                    peer, commands[peer], loads[workload], options.cache, options.timeout
                )
            except (subprocess.SubprocessError, ValueError) as error:
                figures = failed(error)
            record(peer, workload, number, figures)


def main() -> bool:
    options = parse()
    if not options.redraw:
        run(options)
    results, picture = Results.load(options.out), options.out.with_suffix(".svg")
    picture.write_text(chart(results))
    print(table(results))
    print(f"The results are in {options.out}, and the chart in {picture}", file=sys.stderr)
    return any("failure" in run for run in results.runs)


if __name__ == "__main__":
    sys.exit(main())
