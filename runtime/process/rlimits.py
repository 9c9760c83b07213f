"""The limits on a sandboxed command's memory and processes, which prlimit sets from inside."""

from __future__ import annotations

from callboard.messages.errors import invalid_argument

PRLIMIT = "/usr/bin/prlimit"
FORK = ("/bin/sh", "-c", ": & wait")
_RANGES = {"max_memory": (2**24, 2**62), "max_processes": (2, 2**22)}


def check(name: str, value: object) -> None:
    least, most = _RANGES[name]
    if not (value is None or (type(value) is int and least <= value <= most)):
        raise invalid_argument(
            f"{name} must be a whole number of {least:,} or more, not {value!r}."
        )


def prefix(memory: int | None, processes: int | None) -> list[str]:
    """Set inside the user namespace, the count is of that namespace's processes alone."""
    limits = [f"--data={memory}"] if memory else []
    if processes:
        limits.append(f"--nproc={processes + 1}")  # one is bubblewrap's
    return [PRLIMIT, *limits, "--"] if limits else []
