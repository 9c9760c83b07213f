"""A launcher that confines each command with bubblewrap.

The sandbox stays in the command's POSIX session, so signals and the watchdog reach it as they reach
any command. That is safe without --new-session, since the only terminal there is its own.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from attrs import field, frozen

from callboard.messages.errors import describe, invalid_argument
from callboard.process import rlimits
from callboard.process.launchers import SYSTEM_PATH, Launch, unavailable
from callboard.process.secret_files import credentials, private_paths

ENV = "/usr/bin/env"
SIGNALS = "HUP,INT,QUIT,TERM"  # bwrap would die of these, when they are meant for the command
_EVERYTHING = ["--ro-bind", "/", "/"]
SCRATCH = ("/tmp", "/var/tmp", "/run", "/var/run")  # a read-only socket still takes connections
PROBE_TIMEOUT = 10.0

# All that a tenant's command sees of the machine. Another tenant's files could be anywhere else.
_PROGRAMS = "bin sbin lib lib32 lib64 libexec share include"
_SETTINGS = """alternatives ld.so.cache ld.so.conf ld.so.conf.d passwd group nsswitch.conf hosts
resolv.conf services protocols localtime os-release mime.types fonts terminfo ca-certificates
ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs pki/ca-trust"""
SYSTEM = (
    *(Path(top, name) for top in ("/", "/usr", "/usr/local") for name in _PROGRAMS.split()),
    *(Path("/etc", name) for name in _SETTINGS.split()),
)


def _paths(paths: Iterable[str | os.PathLike[str]]) -> tuple[Path, ...]:
    with suppress(TypeError):
        if not isinstance(paths, str):
            return tuple(Path(path).expanduser().absolute() for path in paths)
    raise invalid_argument("hide, show and write must be lists of paths.")


def _real_paths(paths: Iterable[str | os.PathLike[str]]) -> tuple[Path, ...]:
    real = tuple(path.resolve() for path in _paths(paths))
    for path in real:
        if not path.exists():
            raise invalid_argument(f"write names {path}, which does not exist.")
        if path == Path("/") or path.parts[1] in ("proc", "sys"):
            raise invalid_argument(f"write cannot name {path}: that would undo the sandbox.")
    return real


def _find_program(program: str | os.PathLike[str]) -> Path:
    """Not on the host's PATH, which may lead into a work folder."""
    if sys.platform != "linux":
        raise unavailable("Bubblewrap needs Linux. On this system, pass a launcher of your own.")
    if not (path := shutil.which(os.fspath(program), path=SYSTEM_PATH)):
        raise unavailable(
            f"The sandbox needs {program}, which is not installed (looked in {SYSTEM_PATH}). "
            "Install it, as with `apt install bubblewrap`, or give its path as `program`."
        )
    return Path(path).resolve()


@frozen(kw_only=True)
class Bubblewrap:
    """A sandbox for commands, on Linux. Make one, and pass it as `launcher=`.

    A command can write only to the work folder and the paths in `write`. It cannot see keys, logs
    or the paths in `hide`.

    It has no network unless `network` is true. A tenant's command sees only its work folder and the
    system's programs. `show` lets it read more, and lets any command read a well-known credential
    file. `program` is the path of `bwrap`.

    `max_memory` is the bytes that each process may allocate. `max_processes` counts the processes
    and threads of one command.

    Making one tries the sandbox out, and raises `sandbox.unavailable` if it does not work here.
    """

    network: bool = False
    hide: tuple[Path, ...] = field(default=(), converter=_paths)
    show: tuple[Path, ...] = field(default=(), converter=_paths)
    write: tuple[Path, ...] = field(default=(), converter=_real_paths)
    max_memory: int | None = None
    max_processes: int | None = None
    program: Path = field(default=Path("bwrap"), converter=_find_program)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.network, bool):
            raise invalid_argument(f"network must be True or False, not {self.network!r}.")
        rlimits.check("max_memory", self.max_memory)
        rlimits.check("max_processes", self.max_processes)
        if why := self._failure_of([ENV]):
            raise unavailable(
                f"The sandbox cannot start ({why}). It needs bubblewrap 0.8, "
                "GNU env 8.31, and user namespaces: allow those in sysctl "
                "(user.max_user_namespaces), in AppArmor, or in the container's security options."
            )
        if self._limits and (why := self._failure_of([*self._limits, *rlimits.FORK])):
            raise unavailable(
                f"The sandbox's limits cannot be set ({why}). They need {rlimits.PRLIMIT} and "
                "Linux 5.14, and cannot be above the host's own."
            )
        if self.max_processes and not self._failure_of([*rlimits.prefix(None, 1), *rlimits.FORK]):
            raise unavailable(
                "max_processes would not bind here, as Linux exempts root from it. "
                "Run the host as another user."
            )

    @property
    def _limits(self) -> list[str]:
        return rlimits.prefix(self.max_memory, self.max_processes)

    def _failure_of(self, argv: Sequence[str]) -> str | None:
        try:
            tried = subprocess.run(
                self._command_line(argv, _EVERYTHING, []),
                env={},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=PROBE_TIMEOUT,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise unavailable(f"The sandbox cannot start: {describe(error)}") from error
        why = " ".join(tried.stderr.decode(errors="replace").split())[:500]
        return (why or str(tried.returncode)) if tried.returncode else None

    def wrap(self, launch: Launch, /) -> Sequence[str]:
        """The command line that runs `launch` in the sandbox. Raises if it cannot be confined."""
        work = launch.work_dir
        write = () if launch.for_tenant else self.write  # tenants would meet there
        for path in (work, *write):
            what = f"The {'work folder' if path == work else 'writable path'}"
            if path.resolve() != path:
                raise unavailable(f"{what} {path} has been replaced with a link.")
            if self.program.is_relative_to(path):
                raise unavailable(f"{what} holds {self.program}. Use a narrower one.")
        with suppress(OSError):  # what is not there yet cannot be covered
            launch.home_dir.mkdir(0o700, parents=True, exist_ok=True)
        private = [*private_paths(launch.home_dir), *self.hide]
        if launch.for_tenant:
            base = [word for path in (*SYSTEM, *self.show) for word in _if_there(path)]
            holding = (top for top in SYSTEM if top in work.parent.parents)
            private += (top / work.parent.relative_to(top).parts[0] for top in holding)
        else:
            base = _EVERYTHING
            asked = {work, *write, *(path.resolve() for path in self.show)}
            private += (path for path in credentials() if path.resolve() not in asked)
        tmpfs = ["--size", str(self.max_memory), "--tmpfs"] if self.max_memory else ["--tmpfs"]
        options = _mounts(write, private, launch, tmpfs)
        if self.max_memory:  # files there are memory too
            options += [*tmpfs, "/dev/shm", "--remount-ro", "/dev"]
        if self.network:  # it may be a link into /run
            options += _if_there(Path("/etc/resolv.conf").resolve())
        options += ["--remount-ro", "/", "--chdir", os.path.realpath(launch.cwd)]
        return self._command_line([*self._limits, *launch.argv], base, options)

    def _command_line(
        self, argv: Sequence[str], base: Sequence[str], options: Sequence[str]
    ) -> list[str]:
        isolation = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL"]
        if self.network:
            isolation.append("--share-net")
        # Even with no capabilities, root could mount the cgroups anew, or write to /proc/sys.
        if os.getuid() == 0:
            isolation.append("--disable-userns")
        return [
            *(ENV, f"--ignore-signal={SIGNALS}", str(self.program), *isolation),
            *(*base, "--dev", "/dev", "--proc", "/proc", "--remount-ro", "/proc"),
            *options,
            *("--", ENV, f"--default-signal={SIGNALS}", *argv),
        ]


def _if_there(path: Path) -> list[str]:
    return ["--ro-bind-try", str(path), str(path)]


def _mounts(
    write: Sequence[Path], private: Sequence[Path], launch: Launch, tmpfs: list[str]
) -> list[str]:
    work = launch.work_dir
    hidden = {path.resolve() for path in private if path.exists()}
    if work in hidden:
        raise unavailable(f"The sandbox must hide {work}, so that cannot be the work folder.")
    if both := hidden.intersection(write):
        raise unavailable(f"The sandbox must hide {min(both)}, so that cannot be in `write`.")
    # A command that moved a folder on the way to a hidden one would uncover it for the next.
    # A mount point cannot be moved, but a link can always be replaced.
    roots = {work, *write, *(m.path for m in launch.mounts if m.is_writable and m.source == m.path)}
    pinned = set(roots)
    for path in filter(Path.exists, (*private, *(m.path for m in launch.mounts if not m.source))):
        for step in _steps(path):
            inner = (at for at in (step, *step.parents) if at in hidden or at in roots)
            if next(inner, None) in roots:
                if step.is_symlink():
                    raise unavailable(
                        f"The sandbox cannot hide {path}, since a command could change the link "
                        f"{step}. Give the real path."
                    )
                pinned.add(step)
    temporary = filter(os.path.isdir, (*SCRATCH, launch.env.get("TMPDIR", "")))
    scratch = {Path(path).resolve() for path in temporary if os.path.isabs(path)}
    mounts = {path: tmpfs for path in scratch if not any(map(path.is_relative_to, roots))}
    mounts |= {path: ["--bind", str(path)] for path in pinned}
    for mount in launch.mounts:
        bind = "--bind" if mount.is_writable else "--ro-bind"
        mounts[mount.path] = [bind, str(mount.source)] if mount.source else tmpfs
    mounts |= {path: ["--tmpfs"] if path.is_dir() else ["--ro-bind", os.devnull] for path in hidden}
    options = [word for path in sorted(mounts) for word in (*mounts[path], str(path))]
    sealed = sorted(filter(Path.is_dir, hidden - scratch))  # last, as `work` may lie inside one
    return options + [word for path in sealed for word in ("--remount-ro", str(path))]


def _steps(path: Path) -> Iterator[Path]:
    """Every folder and link that a lookup of `path` goes through."""
    for part in (path, *path.parents):
        if part.name != "..":
            step = part.parent.resolve() / part.name
            yield step
            if step.is_symlink():
                yield from _steps(step.parent / step.readlink())
