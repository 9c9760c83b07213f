"""A virtual environment or an npm folder for each peer, and a description of the machine."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from .plan import ON_NODE, PEERS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
Command = list[str | Path]
LIST = """
import importlib.metadata, json
print(json.dumps({d.name.lower(): d.version for d in importlib.metadata.distributions()}))
"""


def output(*command: str | Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, env=env, capture_output=True, check=True, timeout=900)
    return done.stdout.decode()


def install(peer: str, cache: Path) -> Path:
    """The peer's interpreter. A peer stays at the release that it first got; Callboard is fresh."""
    folder = cache / f"python-{platform.python_version()}" / peer
    if not (folder / "bin/pip").exists():
        output(sys.executable, "-m", "venv", folder)
    python = folder / "bin/python"
    output(python, "-m", "pip", "install", *([ROOT] if peer == "callboard" else PEERS[peer]))
    return python


def on_python(peer: str, python: Path) -> tuple[Command, dict]:
    """What starts a measurement of the peer, and its versions."""
    packages = json.loads(output(python, "-I", "-c", LIST))
    name = PEERS[peer][0].partition("[")[0]
    version = packages.get(name, "unknown")
    about = {"version": f"{name} {version}" if peer == "floor" else version, "packages": packages}
    return [python, "-m", f"{__package__}.measure"], about


def on_node(peer: str, cache: Path) -> tuple[Command, dict]:
    """The same for a peer on Node, which it installs if the cache lacks it."""
    path = f"{ROOT / '.venv/node/bin'}{os.pathsep}{os.environ['PATH']}"  # the Makefile's Node first
    node = shutil.which("node", path=path)
    release = node and output(node, "--version").strip().removeprefix("v")
    if not release or int(release.partition(".")[0]) < 22:
        raise FileNotFoundError(f"it needs Node 22 or later, and found {release or 'none'}")
    folder = cache / "node" / peer
    manifests = {name: folder / "node_modules" / name / "package.json" for name in PEERS[peer]}
    if not all(file.exists() for file in (folder / "package.json", *manifests.values())):
        flags = ["--engine-strict", "--ignore-scripts", "--no-audit", "--no-fund"]
        env = os.environ | {"PATH": path}
        output("npm", "install", *flags, "--prefix", folder, *PEERS[peer], env=env)
    (folder / "drivers").mkdir(exist_ok=True)
    for script in HERE.rglob("*.mjs"):  # Node looks for packages beside the script
        shutil.copyfile(script, folder / script.relative_to(HERE))
    packages = {name: json.loads(file.read_text())["version"] for name, file in manifests.items()}
    about = {"version": packages[PEERS[peer][0]], "packages": packages | {"node": release}}
    return [Path(node).absolute(), "--expose-gc", folder / "measure.mjs"], about


def prepare(peer: str, cache: Path) -> tuple[Command, dict]:
    return on_node(peer, cache) if peer in ON_NODE else on_python(peer, install(peer, cache))


def file_system(folder: Path) -> str:
    return output("df", "--output=fstype", folder).split()[-1]


def machine(disk: Path) -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, Linux, {file_system(disk)}, Python {platform.python_version()}"
    )
