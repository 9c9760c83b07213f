"""Callboard hosts many durable LLM agent sessions in one process.

The public API is what this module exports, and its modules `events`, `model`, `hooks`, `sandbox`,
`otel`, `pydantic_ai`, `sync`, `postgres`, `stores`, `testing`, `server` and `client`. Every other
module is internal.

PYTEST_DONT_REWRITE: this package comes with a plugin, so pytest would warn if it is imported first.
"""

from callboard import events
from callboard.actors.feed import SubscriberLagged
from callboard.api.environment import Environment
from callboard.api.harness import Harness
from callboard.api.session import Session
from callboard.api.session_tools import handoff, schedule_tools
from callboard.api.subagents import subagent
from callboard.interface.receipt import Receipt
from callboard.interface.session import HostedSession, SessionLike
from callboard.messages.errors import CallboardError, ToolError
from callboard.messages.events import CANCELLED_RESULT_CONTENT, Event, find_dangling_tool_use_ids
from callboard.messages.values import (
    BackgroundTask,
    Budget,
    CommandInfo,
    ContextUsage,
    HostLimits,
    Limits,
    ModelSettings,
    Outcome,
    PendingApproval,
    PendingCall,
    PendingQuestion,
    QueuedMessage,
    Rewind,
    Schedule,
    SessionInfo,
    Spending,
    Stats,
    Status,
    ToolResult,
    Usage,
    Worktree,
)
from callboard.rules.rule import Rules
from callboard.settings.agents import Agent
from callboard.settings.settings import Overrides
from callboard.tools.builtin.coding import coding_tools
from callboard.tools.builtin.question import ask_user
from callboard.tools.context import ToolContext
from callboard.tools.external import external_tool
from callboard.tools.function import Tool, tool
from callboard.tuning import tune_process

__all__ = [
    "CANCELLED_RESULT_CONTENT",
    "Agent",
    "BackgroundTask",
    "Budget",
    "CallboardError",
    "CommandInfo",
    "ContextUsage",
    "Environment",
    "Event",
    "Harness",
    "HostLimits",
    "HostedSession",
    "Limits",
    "ModelSettings",
    "Outcome",
    "Overrides",
    "PendingApproval",
    "PendingCall",
    "PendingQuestion",
    "QueuedMessage",
    "Receipt",
    "Rewind",
    "Rules",
    "Schedule",
    "Session",
    "SessionInfo",
    "SessionLike",
    "Spending",
    "Stats",
    "Status",
    "SubscriberLagged",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "Usage",
    "Worktree",
    "ask_user",
    "coding_tools",
    "events",
    "external_tool",
    "find_dangling_tool_use_ids",
    "handoff",
    "schedule_tools",
    "subagent",
    "tool",
    "tune_process",
]
