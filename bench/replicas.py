"""One, two and three replicas on one PostgreSQL, beside LangGraph's checkpointer.

python -m bench.replicas [CACHE [ROUNDS]]
python -m bench.replicas --forwarding [ROUNDS]

The second runs Callboard alone, in pairs: turns on their owner, then through another replica.

A replica is a process that runs the turns of `bench.peers`. The database, which is this script's
own and syncs as usual, and the model server share the machine with them.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from bench import model_server
from bench.peers.environments import ROOT, install, machine
from bench.peers.trial import QUIET, owed
from tests.support import postgres

SESSIONS, TURNS = 120, 5  # over all the replicas
LOCAL, FORWARDED = ("callboard", 1, False), ("callboard", 1, True)
CASES = [
    LOCAL,
    FORWARDED,
    ("langgraph", 1, False),
    *((peer, replicas, False) for replicas in (2, 3) for peer in ("callboard", "langgraph")),
]
COUNT = "SELECT sum(calls)::int, sum(wal_bytes)::bigint FROM pg_stat_statements"


def cpu_of(database: postgres.Postgres) -> float:
    root = psutil.Process(database.process.pid)
    while True:
        with suppress(psutil.NoSuchProcess):  # once it is reaped, its time is in the root's
            return sum(sum(process.cpu_times()[:4]) for process in (root, *root.children()))


def run(python: Path, peer: str, env: dict[str, str], shares: list[int], turns: int) -> list[dict]:
    """Each replica's figures. Raises unless the model server saw all the work done."""
    serve = [sys.executable, model_server.__file__]
    with (
        tempfile.TemporaryDirectory() as data,
        subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
    ):
        url, replicas = f"http://127.0.0.1:{int(server.stdout.readline())}/v1", []
        for sessions in shares:
            home = tempfile.mkdtemp(dir=data)
            command = [
                python,
                "-m",
                "bench.peers.measure",
                peer,
                url,
                home,
                str(sessions),
                str(turns),
            ]
            options = {
                "cwd": ROOT,
                "env": {"HOME": home, **QUIET, **env},
                "stdout": subprocess.PIPE,
            }
            replicas.append(subprocess.Popen(command, **options))
        outputs = [replica.communicate()[0] for replica in replicas]
        tally = json.loads(server.communicate()[0])
    for name, count in (owed(len(shares), 1) + owed(sum(shares), turns)).items():
        assert tally[name] == count, f"the model server was sent {tally[name]} {name}, not {count}"
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def measure(
    database: postgres.Postgres, python: Path, peer: str, replicas: int, forward: bool
) -> list[float]:
    env = {"BENCH_STORE": database.url, "BENCH_FORWARD": "1" * forward}
    postgres.query(database.url, "SELECT pg_stat_statements_reset()")
    before = cpu_of(database)
    figures = run(python, peer, env, [SESSIONS // replicas] * replicas, TURNS)
    [(statements, wal)], turns = postgres.query(database.url, COUNT), SESSIONS * TURNS
    began = min(each["ended_at"] - each["wall_s"] for each in figures)
    return [
        turns / (max(each["ended_at"] for each in figures) - began),
        statements / turns,
        statistics.mean(each["cpu_ms"] for each in figures),
        (cpu_of(database) - before) * 1000 / turns,
        wal / 1024 / turns,
    ]


def main(cases: list[tuple[str, int, bool]], peers: dict[str, Path], rounds: int) -> None:
    pythons = {"callboard": Path(sys.executable), **peers}
    results = defaultdict(list)
    # /tmp may be memory, where a sync is free.
    with postgres.running("/var/tmp", shared_preload_libraries="pg_stat_statements") as database:
        postgres.query(database.url, "CREATE EXTENSION pg_stat_statements")
        for peer, python in pythons.items():  # each makes its tables
            run(python, peer, {"BENCH_STORE": database.url}, [1], 1)
        for case in cases * rounds:
            results[case].append(measure(database, pythons[case[0]], *case))
        [(version,)] = postgres.query(database.url, "SHOW server_version")
    print("| | Replicas | Turns a second | Statements | CPU, ms | Database CPU, ms | WAL, KiB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for (peer, replicas, forward), runs in results.items():
        figures = " | ".join(f"{statistics.median(each):.3g}" for each in zip(*runs, strict=True))
        print(
            f"| {peer}{', through another replica' * forward} | {replicas + forward} | {figures} |"
        )
    print(f"\nMedians of {rounds}, for a turn. {machine(Path('/var/tmp'))}, PostgreSQL {version}.")
    pairs = zip(results[LOCAL], results[FORWARDED], strict=True)
    ratios = sorted(forwarded[2] / local[2] for local, forwarded in pairs)
    print(
        f"A forwarded turn takes {statistics.median(ratios):.2f} times the CPU of a local one "
        f"({ratios[0]:.2f} to {ratios[-1]:.2f})."
    )


if __name__ == "__main__":
    rounds = int((sys.argv[2:] or [3])[0])
    if sys.argv[1:2] == ["--forwarding"]:
        main([LOCAL, FORWARDED], {}, rounds)
    else:
        cache = Path(sys.argv[1]) if sys.argv[1:] else ROOT / ".peers"
        main(CASES, {"langgraph": install("langgraph", cache)}, rounds)
