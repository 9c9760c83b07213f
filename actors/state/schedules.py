"""A session's schedules, as a pure fold, and the events that create and fire them."""

from __future__ import annotations

from collections.abc import Container, Iterator
from datetime import UTC, datetime, tzinfo
from itertools import islice, pairwise
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from attrs import evolve
from cronsim import CronSim, CronSimError

from callboard.messages.checks import random_id
from callboard.messages.errors import CallboardError, invalid_argument
from callboard.messages.events import PromptQueued, ScheduleCreated
from callboard.messages.requests import AddSchedule
from callboard.messages.values import Limits, Schedule

MAX_DELAY = 100 * 365 * 86_400
_SAMPLED = 200  # firings of a new cron line, which are checked against the least interval


class Schedules:
    def __init__(self) -> None:
        self.active: dict[str, ScheduleCreated] = {}
        self.used_ids: set[str] = set()
        self._latest: dict[str, str] = {}  # the prompt of each active one's last firing

    def add(self, created: ScheduleCreated) -> None:
        self.active[created.schedule_id] = created
        self.used_ids.add(created.schedule_id)

    def remove(self, schedule_id: str) -> None:
        self.active.pop(schedule_id, None)
        self._latest.pop(schedule_id, None)

    def fired(self, schedule_id: str, prompt: PromptQueued) -> None:
        if prompt.next_at is None or schedule_id not in self.active:
            self.remove(schedule_id)
        else:
            self.active[schedule_id] = evolve(self.active[schedule_id], next_at=prompt.next_at)
            self._latest[schedule_id] = prompt.prompt_id

    def next_at(self, queued: Container[str]) -> float | None:
        return min((each.next_at for each in self._armed(queued)), default=None)

    def firings(
        self, queued: Container[str], now: float, least_interval: float = 0
    ) -> list[PromptQueued]:
        """One prompt for each schedule that is due, however many of its times have passed.

        The rate is kept here too, since the host that made the schedule may have had other limits.
        """
        due = (each for each in self._armed(queued) if each.next_at <= now)
        return [
            PromptQueued(
                prompt_id=random_id("prompt"),
                kind="follow_up",
                text=each.text,
                source="schedule",
                schedule_id=each.schedule_id,
                next_at=_next_time(each, max(now, each.next_at + least_interval - 0.5)),
            )
            for each in sorted(due, key=lambda each: each.next_at)
        ]

    def _armed(self, queued: Container[str]) -> Iterator[ScheduleCreated]:
        """One whose last prompt is still queued waits, so that it cannot fill the queue."""
        return (each for key, each in self.active.items() if self._latest.get(key) not in queued)

    def shown(self, schedule_id: str) -> Schedule:
        if (each := self.active.get(schedule_id)) is None:
            return Schedule(id=schedule_id)
        next_at = datetime.fromtimestamp(each.next_at, _zone(each.tz))
        return Schedule(id=schedule_id, text=each.text, next_at=next_at, cron=each.cron, tz=each.tz)

    def listed(self) -> list[Schedule]:
        return [
            self.shown(key) for key in sorted(self.active, key=lambda k: self.active[k].next_at)
        ]

    def creation(
        self, schedule_id: str, request: AddSchedule, limits: Limits, now: float
    ) -> ScheduleCreated:
        """Raises if the session cannot have this schedule."""
        if sum(when is not None for when in (request.at, request.after, request.cron)) != 1:
            raise invalid_argument("Give exactly one of at, after and cron.")
        _zone(request.tz)
        if request.cron is not None:
            next_at = _first_time(request.cron, request.tz, limits, now)
        else:
            delay = request.at.timestamp() - now if request.at else request.after or 0
            if delay > MAX_DELAY:
                raise invalid_argument("A schedule must fire within 100 years.")
            next_at = max(request.at.timestamp(), now) if request.at else now + delay
        texts = [each.text for each in self.active.values()]
        if len(texts) >= limits.max_schedules:
            text = f"The session has its limit of {len(texts):,} schedules. Cancel one."
            raise CallboardError("schedule.limit", text)
        if texts and sum(map(len, [*texts, request.text])) > limits.max_queued_chars:
            text = f"A session's schedules hold at most {limits.max_queued_chars:,} characters."
            raise CallboardError("schedule.limit", text)
        return ScheduleCreated(
            schedule_id=schedule_id,
            text=request.text,
            next_at=next_at,
            cron=request.cron,
            tz=request.tz,
        )


def _next_time(schedule: ScheduleCreated, after: float) -> float | None:
    return next(_times(schedule.cron, schedule.tz, after), None) if schedule.cron else None


def _first_time(cron: str, tz: str, limits: Limits, now: float) -> float:
    try:
        times = list(islice(_times(cron, tz, now), _SAMPLED))
    except (CronSimError, ValueError) as error:
        text = f'{cron[:80]!r} is not a cron line ({error}). Write one like "0 9 * * MON-FRI".'
        raise invalid_argument(text) from None
    if not times:
        raise invalid_argument(f"The cron line {cron[:80]!r} never fires.")
    if any(b - a < limits.min_schedule_interval for a, b in pairwise(times)):
        text = f"A schedule may fire at most once in {limits.min_schedule_interval:g} seconds."
        raise CallboardError("schedule.limit", text)
    return times[0]


def _times(cron: str, tz: str, after: float) -> Iterator[float]:
    """In an hour that the clocks repeat, cronsim may begin with a time that has passed."""
    times = (each.timestamp() for each in CronSim(cron, datetime.fromtimestamp(after, _zone(tz))))
    return (each for each in times if each > after)


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        text = f'{name!r} is not a time zone. Name one like "Europe/Paris".'
        raise invalid_argument(text) from None
