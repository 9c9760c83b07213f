"""Whole folders as values, and turns that change them."""

import os
import stat
import subprocess

from callboard.testing import Reply, ScriptedModel, call


def tree(top):
    """Each path's mode, with its bytes or its link's target."""
    found = {}
    for folder, folders, files in os.walk(top):
        for path in (os.path.join(folder, name) for name in folders + files):
            mode, content = os.lstat(path).st_mode, None
            if stat.S_ISLNK(mode):
                content = os.readlink(path)
            elif stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, top)] = mode, content
    return found


def shell(folder, script):
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, capture_output=True)


def run(cmd, **more):
    return call("exec_command", cmd=cmd, **{"yield_time_ms": 60_000, **more})


class Puppet(ScriptedModel):
    """Makes the calls that it is given."""

    def __init__(self):
        super().__init__(default=lambda _: self.next.pop(0) if self.next else "Done.")
        self.next = []

    async def turn(self, session, *steps):
        """A list is the calls of one reply. Returns the turn's id."""
        self.next += [Reply(calls=step) if isinstance(step, list) else step for step in steps]
        return (await session.run("Go.")).turn_id


async def last_turn(session):
    return [event.turn_id for event in await session.history() if event.type == "turn.started"][-1]
