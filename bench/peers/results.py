"""The raw results, and the medians that the table and the chart draw from them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Self

from .plan import Workload


@dataclass
class Results:
    machine: str
    workloads: dict[str, Workload]
    peers: dict[str, dict] = field(default_factory=dict)  # version and packages
    runs: list[dict] = field(default_factory=list)  # peer, workload, round, and figures or failure

    @classmethod
    def load(cls, path: Path) -> Self:
        results = cls(**json.loads(path.read_text()))
        results.workloads = {name: Workload(*size) for name, size in results.workloads.items()}
        return results

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def by_round(self, peer: str, workload: str, key: str) -> dict:
        runs = (run for run in self.runs if (run["peer"], run["workload"]) == (peer, workload))
        return {run["round"]: run[key] for run in runs if key in run}

    def failure(self, peer: str, workload: str) -> str | None:
        return next(iter(self.by_round(peer, workload, "failure").values()), None)

    def median(self, peer: str, workload: str, key: str = "cpu_ms") -> float | None:
        """None if any round failed: the rounds that survived would flatter the peer."""
        values = self.by_round(peer, workload, key).values()
        return median(values) if values and not self.failure(peer, workload) else None

    def ratio(self, peer: str, other: str, workload: str) -> float | None:
        """The median of the ratios within each round, so that the machine's drift cancels."""
        ours, theirs = (self.by_round(name, workload, "cpu_ms") for name in (peer, other))
        ratios = [ours[number] / theirs[number] for number in ours.keys() & theirs.keys()]
        failed = self.failure(peer, workload) or self.failure(other, workload)
        return median(ratios) if ratios and not failed else None

    def label(self, peer: str) -> str:
        version = self.peers[peer]["version"]
        if peer == "floor":
            return f"floor ({version})"
        if node := self.peers[peer].get("packages", {}).get("node"):
            return f"{peer} {version} (Node {node.partition('.')[0]})"
        return f"{peer} {version}"

    def method(self) -> str:
        rounds = len({run["round"] for run in self.runs})
        return f"Medians of {rounds} interleaved rounds" if rounds > 1 else "One round"


def figure(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
