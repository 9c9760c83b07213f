"""`crash_test` finds that a tool which claims to be idempotent is not, and passes its mended form.

It needs no model. The bank is a file, since it must outlast the hosts that are killed.

It prints:

    careless_refund: If the host dies:
      - after refund ran, before its result was logged
      - before the session logged tool.completed for refund
    AssertionError: The bank paid [5, 5]
    careful_refund survives every crash
"""

import asyncio
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path

from callboard import Agent, Event, Harness, ToolContext, tool
from callboard.testing import ScriptedModel, call, crash_test


class Bank:
    """Like a real payment service, it pays once for each key."""

    def __init__(self, file: Path) -> None:
        self.file = file

    def pay(self, euros: int, key: str | None = None) -> str:
        with self.file.open("a") as ledger:
            ledger.write(f"{key or secrets.token_hex()} {euros}\n")
        return "paid"

    def payments(self) -> list[int]:
        by_key = dict(line.split() for line in self.file.read_text().splitlines())
        return [int(euros) for euros in by_key.values()]

    def reset(self) -> None:
        self.file.write_text("")


def careless_refund(euros: int, context: ToolContext[Bank]) -> str:
    """Pay the customer back."""
    return context.deps.pay(euros)


def careful_refund(euros: int, context: ToolContext[Bank]) -> str:
    """Pay the customer back."""
    return context.deps.pay(euros, key=context.idempotency_key)


async def scenario(harness: Harness) -> None:
    """It runs again after each crash. The ids make that safe."""
    session = await harness.create_session(id="order-7", agent="billing", exist_ok=True)
    await session.run("Refund me 5 euros.", prompt_id="refund")


async def try_crashes(refund: Callable[..., str], bank: Bank) -> None:
    def paid_once(events: list[Event]) -> None:
        assert bank.payments() == [5], f"The bank paid {bank.payments()}"

    model = ScriptedModel(call("refund", euros=5), "Refunded.")
    billing = Agent("billing", tools=[tool(refund, name="refund", idempotent=True)])
    app = Harness(model=model, agents=[billing], deps=bank)
    await crash_test(app, scenario, paid_once, reset=bank.reset)


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for refund in (careless_refund, careful_refund):
            try:
                await try_crashes(refund, Bank(Path(folder, "bank")))
            except AssertionError as error:
                lines = str(error).split("\n\n")[1].splitlines()  # the report's first finding
                print(f"{refund.__name__}:", "\n".join([*lines[:3], lines[-1]]))
            else:
                print(refund.__name__, "survives every crash")


asyncio.run(main())
