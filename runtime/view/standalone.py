"""The items of events that mean the same whatever came before them."""

from __future__ import annotations

import time

from callboard.messages import events
from callboard.view import items
from callboard.view.items import Item


def standalone(payload: object) -> Item | None:
    """The item for an event whose meaning does not depend on those before it."""
    match payload:
        case events.StatusUpdate():
            return items.StatusChange(status=payload.status)
        case events.MessageAppended(source="task", text=report):
            return items.Notice(kind="task", text=report.strip().partition("\n")[0], detail=report)
        case events.MessageAppended(source="retry"):
            return items.Notice(kind="resumed", text="The failed turn is tried again.")
        case events.PromptQueued(source="task" | "retry"):
            return None
        case events.PromptQueued() | events.MessageAppended():
            return items.UserMessage(
                id=payload.prompt_id,
                state="queued" if isinstance(payload, events.PromptQueued) else "delivered",
                text=payload.text,
                images=payload.images,
                documents=payload.documents,
                source=payload.source,
            )
        case events.CommandInvoked(prompt_id=key):
            return items.UserMessage(id=key, state="delivered", text=payload.text, source="command")
        case events.PromptDropped():
            return items.UserMessage(id=payload.prompt_id, state="dropped")
        case events.CompactionStarted():
            return items.Compaction(state="running", reason=payload.reason)
        case events.CompactionEnded():
            return items.Compaction(
                state=payload.outcome,
                summary=payload.summary,
                tokens_before=payload.tokens_before,
                tokens_after=payload.context_usage.tokens if payload.context_usage else None,
                error=payload.error,
            )
        case events.BackgroundStarted(task_id=key):
            return items.Task(
                id=key, state="running", command=payload.command, notify=payload.notify
            )
        case events.BackgroundEnded(task_id=key):
            return items.Task(id=key, state=payload.status, exit_code=payload.exit_code)
        case events.SessionCreated() | events.SessionConfigured():
            return items.Setting(name="work_dir", value=payload.work_dir)
        case events.SessionModel():
            return items.Setting(name="model", value=payload.model)
        case events.SessionName():
            return items.Setting(name="name", value=payload.name)
        case events.CommandOutput():
            return items.Notice(kind="command", level=payload.level, text=payload.message)
        case events.SubagentStarted(session_id=child):
            text = f"A subagent works in session {child}."
            return items.Notice(kind="subagent", text=text, detail=child)
        case events.SubagentAssigned(session_id=child):
            return items.Task(id=child, state="running", command=payload.text[:500], notify=True)
        case events.SubagentReported(session_id=child):
            return items.Task(id=child, state=payload.status)
        case events.SubagentStopped(session_id=child):
            text = f"The subagent {child} is stopped by {payload.reason}."
            return items.Notice(kind="subagent", text=text, detail=child)
        case events.SessionForked(source=source):
            return items.Notice(kind="forked", text=f"Forked from session {source}.", detail=source)
        case events.FilesRestored(restored=restored, conflicts=conflicts):
            text = f"Files restored: {len(restored)}."
            text += f" Left, as others have changed them: {len(conflicts)}." if conflicts else ""
            return items.Notice(kind="rewound", text=text, detail=payload.rewind_id)
        case events.OutputRejected(reason=reason):
            text = f"The reply was sent back: {reason}"
            return items.Notice(kind="rejected", level="warning", text=text, detail=reason)
        case events.ModelCorrected(reason=reason):
            did = "repeats itself" if reason == "repeats" else "wrote a tool call as text"
            text = f"The model {did}, and was told so."
            return items.Notice(kind="rejected", level="warning", text=text, detail=reason)
        case events.LogRepaired(dropped_bytes=size, saved_as=file):
            text = f"The log was repaired. {size} unreadable bytes are in {file}."
            return items.Notice(kind="repaired", level="error", text=text)
    return None


def about_hosting(payload: object) -> items.Notice | None:
    """Who works on the session, and when."""
    match payload:
        case events.SessionAgent(agent=str(name)):
            return items.Notice(kind="agent", text=f"The agent is now {name}.", detail=name)
        case events.TurnPaused():
            return items.Notice(kind="paused", text="The turn was paused.")
        case events.TurnResumed(cut=cut):
            text = "The turn was cut off, and is taken up again." if cut else "The turn goes on."
            return items.Notice(kind="resumed", text=text)
        case events.SessionQuarantined(reason=reason):
            text = f"The session was quarantined. {reason}"
            return items.Notice(kind="quarantined", level="error", text=text, detail=reason)
        case events.SessionReleased():
            return items.Notice(kind="released", text="The session was released from quarantine.")
        case events.ScheduleCreated(schedule_id=key, cron=cron):
            first = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(payload.next_at))
            when = f"{first}, and then by {cron} in {payload.tz}" if cron else first
            text = f"Scheduled for {when}: {payload.text[:200]}"
            return items.Notice(kind="schedule", text=text, detail=key)
        case events.ScheduleCancelled(schedule_id=key):
            return items.Notice(kind="schedule", text=f"Cancelled the schedule {key}.", detail=key)
    return None
