"""The tables, and the steps that bring a database up to them."""

from __future__ import annotations

from callboard.messages.errors import CallboardError
from callboard.postgres.connection import Connection

# Only ever add a step: databases in use have run the earlier ones.
STEPS = [
    """
    CREATE TABLE callboard_hosts (
        id bigint PRIMARY KEY,
        address text NOT NULL,
        expires_at timestamptz NOT NULL
    );
    -- An append changes no indexed column, so with room on its page it touches no index.
    CREATE TABLE callboard_sessions (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        id text NOT NULL UNIQUE,
        created_at float8 NOT NULL,
        updated_at timestamptz NOT NULL DEFAULT now(),
        tags text[] NOT NULL,
        last_seq bigint NOT NULL,
        owner bigint REFERENCES callboard_hosts ON DELETE SET NULL,
        token bigint,  -- of the latest claim; kept with no owner while there may be work to adopt
        busy boolean NOT NULL DEFAULT false
    ) WITH (fillfactor = 70);
    CREATE INDEX ON callboard_sessions (created_at, key);
    CREATE INDEX ON callboard_sessions USING gin (tags);
    CREATE INDEX ON callboard_sessions (owner) WHERE owner IS NOT NULL;
    CREATE INDEX ON callboard_sessions (token) WHERE owner IS NULL AND token IS NOT NULL;
    CREATE TABLE callboard_events (
        session bigint NOT NULL,
        seq bigint NOT NULL,
        line text NOT NULL,
        type text GENERATED ALWAYS AS (split_part(split_part(line, '"type":', 2), '"', 2)) STORED,
        PRIMARY KEY (session, seq)
    );
    CREATE INDEX ON callboard_events (session) WHERE type LIKE 'session.%';
    CREATE TABLE callboard_images (
        session bigint REFERENCES callboard_sessions ON DELETE CASCADE,
        id text,
        data bytea NOT NULL,
        PRIMARY KEY (session, id)
    );
    CREATE UNLOGGED TABLE callboard_mail (
        address text,
        number bigint GENERATED ALWAYS AS IDENTITY,
        body bytea NOT NULL,
        PRIMARY KEY (address, number)
    );
    """,
    """
    ALTER TABLE callboard_hosts ADD era text;  -- null if only its lease can tell that it is gone
    -- The database derives the indexed columns, so they are right whoever writes, even a host of
    -- schema 1. While a session has an owner they stay the same, so an append touches no index.
    ALTER TABLE callboard_sessions
        ADD standing_seq bigint,  -- its standing is known while this is its last_seq
        ADD state text,
        ADD carrier text,
        ADD wake_at float8,
        ADD imported boolean NOT NULL DEFAULT false,  -- written with no standing, and not parked
        ADD due_at float8 GENERATED ALWAYS AS (
            CASE WHEN owner IS NULL AND standing_seq = last_seq THEN
                CASE WHEN busy THEN 0 ELSE wake_at END
            END
        ) STORED,
        ADD free_state text GENERATED ALWAYS AS (CASE WHEN owner IS NULL THEN state END) STORED,
        ADD free_updated_at timestamptz GENERATED ALWAYS AS (
            CASE WHEN owner IS NULL THEN updated_at END
        ) STORED,
        ADD refold_rank smallint GENERATED ALWAYS AS (
            CASE WHEN standing_seq = last_seq THEN NULL
                WHEN owner IS NOT NULL THEN 2 WHEN busy THEN 0 ELSE 1
            END
        ) STORED;
    CREATE INDEX ON callboard_sessions (carrier, due_at) WHERE due_at IS NOT NULL;
    CREATE INDEX ON callboard_sessions (free_updated_at, key) WHERE free_updated_at IS NOT NULL;
    CREATE INDEX ON callboard_sessions (free_state, created_at, key) WHERE free_state IS NOT NULL;
    CREATE INDEX ON callboard_sessions (free_state, free_updated_at, key)
        WHERE free_state IS NOT NULL;
    CREATE INDEX ON callboard_sessions (refold_rank) WHERE refold_rank IS NOT NULL;
    CREATE TABLE callboard_labels (
        session bigint PRIMARY KEY REFERENCES callboard_sessions ON DELETE CASCADE,
        labels text NOT NULL,
        words tsvector NOT NULL
    );
    CREATE INDEX ON callboard_labels USING gin (words);
    -- These three outlive their sessions, so their ids and tags are hashes.
    CREATE TABLE callboard_accounts (
        number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        id text NOT NULL UNIQUE,
        tags text[] NOT NULL,
        session bigint,
        counted_seq bigint  -- the charges of that session's log are here, up to this event
    );
    CREATE INDEX ON callboard_accounts (session);
    CREATE INDEX ON callboard_accounts USING gin (tags);
    CREATE TABLE callboard_charges (
        account bigint,
        seq bigint,
        at float8,
        cost float8 NOT NULL,
        input_tokens numeric NOT NULL,
        output_tokens numeric NOT NULL,
        cache_read_tokens numeric NOT NULL,
        cache_write_tokens numeric NOT NULL,
        estimated boolean NOT NULL,
        PRIMARY KEY (account, at, seq)
    );
    CREATE TABLE callboard_deletions (id text PRIMARY KEY, at timestamptz NOT NULL);
    CREATE TABLE callboard_bookmarks (
        session bigint PRIMARY KEY REFERENCES callboard_sessions ON DELETE CASCADE,
        seq bigint NOT NULL,
        last_line bytea NOT NULL,  -- its SHA-256
        data bytea NOT NULL
    );
    -- A log that is changed by hand must be read again. No append fires these. An empty row is
    -- left, so that a fold which began before the change cannot save what it has read.
    CREATE OR REPLACE FUNCTION callboard_drop_bookmarks() RETURNS trigger
    LANGUAGE plpgsql AS $drop$ BEGIN
        EXECUTE format($empty$
            INSERT INTO %1$I.callboard_bookmarks SELECT key, 0, '', '' FROM %1$I.callboard_sessions
            WHERE key IN (SELECT session FROM changed)
            ON CONFLICT (session) DO UPDATE SET seq = 0, last_line = '', data = ''
        $empty$, TG_TABLE_SCHEMA);
        RETURN NULL;
    END $drop$;
    CREATE TRIGGER changed AFTER UPDATE ON callboard_events REFERENCING OLD TABLE AS changed
        EXECUTE FUNCTION callboard_drop_bookmarks();
    CREATE TRIGGER removed AFTER DELETE ON callboard_events REFERENCING OLD TABLE AS changed
        EXECUTE FUNCTION callboard_drop_bookmarks();
    ANALYZE callboard_sessions;
    """,
]

STEP_TIMEOUT = 600.0  # seconds, since a step may rewrite a table

_LOCK = 0x63616C6C626F6172  # "callboar"
_LOOK = "SELECT current_setting('server_encoding'), to_regclass('callboard_schema') IS NOT NULL"
_BEFORE_STEP = (
    f"SELECT pg_advisory_xact_lock({_LOCK})",
    "CREATE TABLE IF NOT EXISTS callboard_schema (version integer PRIMARY KEY)",
)
_STEP = """
DO $step$ BEGIN
    IF NOT EXISTS (SELECT FROM callboard_schema WHERE version = {version}) THEN
        {step}
        INSERT INTO callboard_schema VALUES ({version});
    END IF;
END $step$
"""


async def bring_up(connection: Connection) -> None:
    """Hosts that start together take turns. One that finds it current needs no right to create."""
    [(encoding, exists)] = await connection.run(_LOOK)
    if encoding not in ("UTF8", "SQL_ASCII"):
        text = f"The database's encoding is {encoding}. Create one with ENCODING 'UTF8'."
        raise CallboardError("store.unsupported", text)
    found = len(await connection.run("SELECT version FROM callboard_schema")) if exists else 0
    if found > len(STEPS):
        raise CallboardError(
            "log.newer_format",
            f"The database has version {found} of the schema, and this release knows up to "
            f"{len(STEPS)}. Upgrade callboard to use it.",
        )
    for version, step in enumerate(STEPS[found:], found + 1):
        sql = (*_BEFORE_STEP, _STEP.format(version=version, step=step))
        await connection.run(sql, seconds=STEP_TIMEOUT)
