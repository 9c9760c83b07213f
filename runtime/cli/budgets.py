"""The budget flags of `run`."""

from typing import Annotated, Any

from attrs import asdict, evolve, frozen
from cyclopts import Parameter

from callboard import Budget
from callboard.messages.errors import invalid_argument


@Parameter(name="*")
@frozen(kw_only=True)
class BudgetFlags:
    max_steps: Annotated[int | None, Parameter(help="Model calls in a turn.")] = None
    max_tokens: Annotated[int | None, Parameter(help="Tokens in a turn, in and out.")] = None
    max_cost: Annotated[float | None, Parameter(help="Dollars in a turn.")] = None
    max_seconds: Annotated[float | None, Parameter(help="Seconds of work in a turn.")] = None
    max_session_tokens: Annotated[int | None, Parameter(help="Tokens in all its turns.")] = None
    max_session_cost: Annotated[float | None, Parameter(help="Dollars in all its turns.")] = None

    def check(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not 0 < value < 2**63:
                flag = f"--{name.replace('_', '-')}"
                raise invalid_argument(f"{flag} must be a positive number, not {value}.")

    def changes(self, turn: Budget | None, session: Budget | None) -> dict[str, Any]:
        """The settings that it changes, by name. A bound that no flag names stays as it is."""
        budgets = {"turn_budget": turn, "session_budget": session}
        changed: dict[str, Any] = {}
        for flag, value in asdict(self).items():
            name = "session_budget" if "session" in flag else "turn_budget"
            if value is not None:
                budget = changed.get(name) or budgets[name] or Budget()
                changed[name] = evolve(budget, **{flag.rpartition("_")[2]: value})
        return {name: budget for name, budget in changed.items() if budget != budgets[name]}
