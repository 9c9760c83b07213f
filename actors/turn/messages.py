"""What the TurnKernel accepts, beyond the commands that it shares with other actors.

Each result carries the number of the step that started it, so that a late one can be dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attrs import frozen

from callboard.actors.fallbacks import Choice
from callboard.actors.ports import Setup
from callboard.actors.turn.assignments import AssignmentMessage
from callboard.actors.turn.tool_runner import Halted, Ran
from callboard.messages import commands, events
from callboard.messages.commands import Recipient, Reply
from callboard.messages.conversation import Message, ModelReply, Part

ToQueue = commands.Demand | commands.TakeSteers | commands.Hold | commands.Release


@frozen
class Start:
    """A turn that is open in the log stays paused until `Continue`."""

    queue: Recipient[ToQueue]


@frozen
class Pause:
    """Log that this load is not running the open turn, so that a crash is not blamed on it."""


@frozen
class Continue:
    prompt: commands.Prompt | None  # the one that began the turn, if this process was given it


@frozen
class UseSetup:
    """The settings have changed. The kernel records `changes`, and then sends `done`."""

    done: commands.Acknowledge[Any]
    setup: Setup
    model: Choice | None = None  # with None, the present one is resolved afresh
    is_own_model: bool = False  # an object that a later load must be given again
    changes: Sequence[events.Payload] = ()


@frozen
class GoBack:
    """Log a rewind, after which the model has `messages`. Refused unless the kernel is idle."""

    reply: Reply[None]
    rewound: events.SessionRewound
    messages: Sequence[Message]


@frozen
class Proceed:
    step: int


@frozen
class Resolved:
    step: int
    model: Choice | BaseException


@frozen
class Streamed:
    step: int
    parts: Sequence[Part]


@frozen
class Replied:
    step: int
    reply: ModelReply | BaseException


@frozen
class Screened:
    step: int
    rulings: Sequence[events.ToolScreened] | BaseException


@frozen
class RunCalls:
    step: int
    call_ids: Sequence[str]


@frozen
class Expire:
    """A wait's deadline may have passed."""


@frozen
class Summarised:
    step: int
    ended: events.CompactionEnded | BaseException


Result = Streamed | Proceed | Resolved | Replied | Screened | RunCalls | Summarised
Control = (
    commands.StopTurn
    | commands.AnswerWait
    | commands.CloseWait
    | Expire
    | GoBack
    | commands.StartCompaction
    | commands.Close
)
FromWork = Ran | Halted | commands.OpenWait | AssignmentMessage | commands.Crashed
KernelMessage = Start | Pause | Continue | UseSetup | commands.Deliver | Control | Result | FromWork
