"""One run: a fresh model server, a fresh process for the peer, and proof that it did the work."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from bench import model_server
from bench.model_server import AFTER, BEFORE

from .environments import ROOT, Command
from .plan import Workload, passes

# With HOME, the whole of a peer's environment: no keys, proxies or tracing settings reach it.
QUIET = {
    "DO_NOT_TRACK": "1",
    "AGNO_TELEMETRY": "false",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


def owed(sessions: int, turns: int) -> Counter[str]:
    """What the server counts if both requests of every turn carry the whole history."""
    now, earlier = sessions * turns, sessions * turns * (turns - 1)
    return Counter(
        requests=2 * now,
        prompts=earlier + 2 * now,
        words=earlier * (BEFORE + AFTER) + now * BEFORE,
        payloads=2 * earlier + 2 * now,  # once in the call and once in its result
    )


def trial(peer: str, measure: Command, load: Workload, disk: Path, timeout: float) -> dict:
    """The run's figures. Raises if the peer failed, timed out or skipped some of the work."""
    times = passes(peer, load)
    serve = [sys.executable, model_server.__file__, str(load.pause)]
    with (
        tempfile.TemporaryDirectory(dir=disk) as data,
        subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
    ):
        url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        arguments = [peer, url, data, str(load.sessions), str(load.turns), str(times)]
        try:
            done = subprocess.run(
                [*measure, *arguments],
                cwd=ROOT,
                env={"HOME": data, **QUIET},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
                check=True,
            )
        finally:
            report, _ = server.communicate()
        stored = sum(path.stat().st_size for path in Path(data).rglob("*") if path.is_file())
    tally = json.loads(report)
    for name, count in (owed(1, 1) + owed(times * load.sessions, load.turns)).items():
        if tally.get(name) != count:
            raise ValueError(f"the server was sent {tally.get(name)} {name}, not {count}")
    if stored < times * load.sessions * load.turns * 2 * len(model_server.PAYLOAD):
        raise ValueError(f"only {stored} bytes were stored")
    served = {f"server_{name}": tally[name] for name in ("cpu_s", "connections", "peak_streams")}
    return json.loads(done.stdout.splitlines()[-1]) | served | {"stored_bytes": stored}
