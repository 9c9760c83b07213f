"""Finds the server that can be written to, among a URL's hosts and each host's addresses.

All of a store's connections go to one host. One that only reads or listens would never notice that
its server had been replaced, so when any finds that out, all are told to leave.
"""

from __future__ import annotations

import asyncio
import random
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address

import psycopg

from callboard.postgres.deaths import LifeSign
from callboard.postgres.url import HostEntry, Url
from callboard.postgres.wire import Wire

CONNECT_TIMEOUT = 5.0  # seconds, shared between the hosts and their addresses
LEAST_SHARE = 2.0  # or, with many addresses, a distant server would have too little at each

# libpq's target_session_attrs believes what a pooler remembers from before a failover. And an
# error, unlike an answer, makes the pooler give up that server connection.
_REQUIRE_WRITABLE = """
DO $$ BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RAISE 'the server is read-only' USING ERRCODE = 'read_only_sql_transaction';
    END IF;
END $$
"""


class Database:
    def __init__(self, url: object) -> None:
        self.url = Url(url)
        self.life_sign = LifeSign()
        self.on_leave: list[Callable[[], None]] = []
        self._hosts = self._balanced(self.url.hosts)  # the first is the one in use

    def leave(self) -> None:
        """Tell every connection to drop the server that it has, and to connect again."""
        for call in self.on_leave:
            call()

    async def connect(self) -> Wire:
        reasons: list[str] = []
        for host in list(self._hosts):
            try:
                async with asyncio.timeout(self._timeout_for(1)):
                    addresses = self._balanced(await _resolve(host))
            except (OSError, UnicodeError) as error:
                reasons.append(f"cannot look up the host's name: {reason_for(error)}")
                continue
            for address in addresses:
                try:
                    async with asyncio.timeout(self._timeout_for(len(addresses))):
                        wire = await self._open(address)
                except (psycopg.Error, TimeoutError) as error:
                    reasons.append(reason_for(error))
                    continue
                if host != self._hosts[0]:
                    self._hosts.remove(host)
                    self._hosts.insert(0, host)
                    self.leave()
                return wire
        raise psycopg.OperationalError("; ".join(dict.fromkeys(reasons)))

    async def _open(self, address: HostEntry, *, with_options: bool = True) -> Wire:
        # An empty part must replace a list, but not what a service file says.
        own = {name: part for name, part in address._asdict().items() if part or self.url.get(name)}
        parameters = {"keepalives_idle": str(self.life_sign.patience), **self.url.parameters, **own}
        wire = Wire(parameters if with_options else {**parameters, "options": ""})
        try:
            await wire.connect()
            await wire.run([_REQUIRE_WRITABLE])
            if with_options and await wire.is_direct():
                await wire.set_up_direct()
                await self.life_sign.show_on(wire)
            else:
                wire.set_up_pooled(self.url.settings())
            return wire
        except BaseException as error:
            wire.close()
            if not (with_options and "unsupported startup parameter" in str(error)):  # PgBouncer
                raise
        return await self._open(address, with_options=False)

    def _timeout_for(self, addresses: int) -> float:
        share = CONNECT_TIMEOUT / len(self._hosts) / addresses
        return self.url.connect_timeout or max(share, LEAST_SHARE)

    def _balanced(self, hosts: list[HostEntry]) -> list[HostEntry]:
        if self.url.get("load_balance_hosts") == "random":
            return random.sample(hosts, len(hosts))
        return hosts


def reason_for(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") or "it did not answer"


async def _resolve(host: HostEntry) -> list[HostEntry]:
    """libpq would block the event loop while it looked up a name."""
    if host.hostaddr or not host.host or host.host.startswith(("/", "@")):  # a Unix socket
        return [host]
    with suppress(ValueError):  # an address need not wait for one of the loop's threads
        return [host._replace(hostaddr=str(ip_address(host.host)))]
    found = await asyncio.get_running_loop().getaddrinfo(host.host, None, type=socket.SOCK_STREAM)
    return [host._replace(hostaddr=str(address[0])) for *_, address in found]
