"""How near `callboard bench --find-max` lands to a limit that is known.

The host has a cap on model calls, and each reply takes a fixed time. So it can serve the cap
divided by that time, and no more. Run it from the repository's root.
"""

import json
import os
import subprocess
import sys

from callboard import Harness, HostLimits

DELTAS = 50  # in a reply of the loopback model
CASES = [(8, 0.4, []), (3, 0.25, ["--fail-if", "turn.p99>1000"]), (20, 0.5, [])]


def capped() -> Harness:
    return Harness(host_limits=HostLimits(max_model_calls=int(os.environ["MODEL_CALLS"])))


def main() -> int:
    errors = []
    for cap, seconds, thresholds in CASES:
        command = [sys.executable, "-m", "callboard.cli", "bench", "--app", "bench.find_max:capped"]
        command += ["--find-max", "--duration", "3", "--delay", str(seconds / DELTAS), "--json"]
        env = {**os.environ, "MODEL_CALLS": str(cap)}
        done = subprocess.run([*command, *thresholds], env=env, stdout=subprocess.PIPE, check=True)
        search = json.loads(done.stdout)["search"]
        errors.append(search["max_load"] / (cap / seconds) - 1)
        print(
            f"{cap} calls of {seconds} s: the limit is {cap / seconds:g}/s, and it found "
            f"{search['max_load']:g} ({errors[-1]:+.0%}) in {len(search['steps'])} steps, at a "
            f"load average of {os.getloadavg()[0]:.1f}. {search['gave_out']}",
            flush=True,
        )
    return int(max(map(abs, errors)) > 0.15)


if __name__ == "__main__":
    sys.exit(main())
