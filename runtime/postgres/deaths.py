"""Tells a host that has died from one that is only silent, so that nobody waits out its lease.

Each connection of a host shares one advisory lock, which is therefore free once all have closed.
That shows a death only if the host's own system closed them. Three other things could have:

- Something in between. So a connection through a pooler or a proxy takes no lock. Nor does one to
  a Unix socket, where a proxy cannot be told from the server.
- The server. So each renewal of a lease notes the server's *era*, which ends with a restart, a
  crash, a failover or a `pg_terminate_backend`. A host from another era is not judged.
- The host itself, as all do when the server turns read-only. So a host that has had to reconnect
  judges nobody for a lease: the others may only be slower.

A partition or a freeze closes nothing. In all these cases, the lease decides.
"""

from __future__ import annotations

import math
import os
import secrets
import time

from callboard.postgres.wire import Wire

LOOK_EVERY = 0.35  # seconds
GRACE = 0.55  # seconds for a dead host's commands to be killed, and for a live host to reconnect

# After a crash the server keeps its start time, but resets its statistics. Before PostgreSQL 14 it
# does not count killed sessions, so the era is null and no host is judged.
_ERA = """(
    SELECT extract(epoch FROM pg_postmaster_start_time())
        || ' ' || (SELECT extract(epoch FROM stats_reset) FROM pg_stat_archiver)
        || ' ' || coalesce(extract(epoch FROM stats_reset), 0)
        || ' ' || (to_jsonb(d) ->> 'sessions_killed')
    FROM pg_stat_database d WHERE datname = current_database()
)"""
OWN_ERA = f"CASE WHEN current_setting('callboard.has_lock', true) = 'on' THEN {_ERA} END"
SEEMS_DEAD = f"""
CASE WHEN pg_try_advisory_xact_lock(hashtextextended(address, 0)) THEN era = {_ERA} END
"""
LOOK = f"""
SELECT id, {SEEMS_DEAD} FROM callboard_hosts WHERE address <> %(address)s AND era IS NOT NULL
"""

# A proxy connects from a port of its own. A router that only translates addresses seldom does.
# The server must not hang up on a silent host that still has its lease.
_TAKE_LOCK = """
SELECT pg_advisory_lock_shared(hashtextextended(%(address)s, 0)),
       set_config('callboard.has_lock', 'on', false),
       set_config('tcp_keepalives_idle', %(patience)s, false),
       set_config('tcp_user_timeout', '0', false),
       CASE WHEN current_setting('idle_session_timeout', true) IS NOT NULL THEN
           set_config('idle_session_timeout', '0', false)
       END
WHERE inet_client_port() = %(port)s::integer
"""


class LifeSign:
    """This host's lock."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self.patience = 10  # seconds of silence before either end of a connection probes it

    @property
    def address(self) -> str:
        """It has the process's id, since a Harness may be made before a fork and started after."""
        return f"callboard_{self._name}_{os.getpid()}"

    def outlast(self, lease: float) -> None:
        self.patience = max(self.patience, math.ceil(lease))

    async def show_on(self, wire: Wire) -> None:
        values = {"address": self.address, "patience": str(self.patience), "port": wire.own_port()}
        await wire.run([_TAKE_LOCK], values)


class Suspects:
    """The hosts that have seemed dead at every look, and since when."""

    def __init__(self) -> None:
        self._since: dict[int, float] = {}
        self.pause = LOOK_EVERY  # seconds to the next look

    def dead(self, seem_dead: dict[int, bool]) -> list[int]:
        """It is given every host that can be judged. With none, it looks less often."""
        now = time.monotonic()
        self._since = {host: self._since.get(host, now) for host in seem_dead if seem_dead[host]}
        if self._since:
            self.pause = GRACE / 5
        else:
            self.pause = LOOK_EVERY if seem_dead else 3 * LOOK_EVERY
        return [host for host, since in self._since.items() if now - since >= GRACE]
