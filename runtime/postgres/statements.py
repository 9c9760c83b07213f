"""The store's SQL, but for appends, leases and listings. Each is a whole transaction."""

from callboard.postgres import standings

_NEW_STANDING = f"SELECT * FROM json_to_record(%(standing)s::json) AS r ({standings.RECORD})"
_NEW_COLUMNS = (
    "id, created_at, tags, last_seq, state, carrier, busy, wake_at, standing_seq, imported"
)
_NEW_VALUES = """
%(id)s, %(created_at)s, %(tags)s, %(last_seq)s, state, carrier, busy, wake_at,
CASE WHEN state IS NOT NULL THEN %(last_seq)s END, state IS NULL
"""

_CREATE = f"""
WITH standing AS ({_NEW_STANDING}), made AS (
    INSERT INTO callboard_sessions ({_NEW_COLUMNS}, owner, token)
    SELECT {_NEW_VALUES}, %(owner)s, %(token)s FROM standing
    ON CONFLICT DO NOTHING RETURNING key, last_seq
), stored AS (
    INSERT INTO callboard_events (session, seq, line)
    SELECT key, seq, line FROM made, unnest(%(lines)s::text[]) WITH ORDINALITY AS l (line, seq)
), labelled AS ({standings.store_labels("made, standing")})
"""
CREATE = f"{_CREATE} SELECT key, last_seq FROM made"
CREATE_WITH_IMAGES = f"""{_CREATE}, shown AS (
    INSERT INTO callboard_images
    SELECT key, id, data FROM made, unnest(%(images)s::text[], %(data)b::bytea[]) AS i (id, data)
)
SELECT key, last_seq FROM made
"""

# A claim of this host's own may still be on its way out.
CLAIM = """
UPDATE callboard_sessions SET owner = %(owner)s, token = %(token)s
WHERE id = %(id)s AND (owner IS NULL OR owner = %(owner)s)
RETURNING key, last_seq, busy
"""

FIND = "SELECT key FROM callboard_sessions WHERE id = %(id)s"

IDS = "SELECT id FROM callboard_sessions ORDER BY created_at, key"

# A session with no such events gives one row of nulls. The last row is the one that fills `bytes`.
READ = """
SELECT seq, line, size FROM callboard_sessions LEFT JOIN LATERAL (
    SELECT seq, line, sum(octet_length(line)) OVER (ORDER BY seq) AS size FROM callboard_events
    WHERE session = key AND seq > %(after)s AND seq <= %(until)s ORDER BY seq LIMIT %(limit)s
) AS events ON size - octet_length(line) < %(bytes)s
WHERE id = %(id)s ORDER BY seq
"""

COPY = f"""
WITH source AS (
    SELECT key FROM callboard_sessions WHERE id = %(source)s
), standing AS ({_NEW_STANDING}), made AS (
    INSERT INTO callboard_sessions ({_NEW_COLUMNS}) SELECT {_NEW_VALUES} FROM source, standing
    ON CONFLICT DO NOTHING RETURNING key
), stored AS (
    INSERT INTO callboard_events (session, seq, line)
    SELECT made.key, seq, line FROM made, (
        SELECT seq, line FROM unnest(%(lines)s::text[]) WITH ORDINALITY AS l (line, seq)
        UNION ALL
        SELECT seq, line FROM callboard_events
        WHERE session = (SELECT key FROM source) AND seq > 1 AND seq <= %(until)s
        UNION ALL
        SELECT %(until)s + n, line FROM unnest(%(rest)s::text[]) WITH ORDINALITY AS l (line, n)
    ) AS lines
), shown AS (
    INSERT INTO callboard_images
    SELECT made.key, id, data FROM made, callboard_images
    WHERE session = (SELECT key FROM source) AND id = ANY (%(images)s::text[])
), labelled AS ({standings.store_labels("made, standing")})
SELECT key FROM made
"""

PUT_IMAGE = """
WITH owning AS (
    SELECT key FROM callboard_sessions WHERE id = %(id)s
), stored AS (
    INSERT INTO callboard_images SELECT key, %(image)s, %(data)b FROM owning ON CONFLICT DO NOTHING
)
SELECT key FROM owning
"""

GET_IMAGE = """
SELECT data FROM callboard_images JOIN callboard_sessions s ON session = key
WHERE s.id = %(id)s AND callboard_images.id = %(image)s
"""

# A log that has grown since its charges were stored is refused, as one that is in use.
DELETE = """
WITH gone AS (
    DELETE FROM callboard_sessions WHERE key = %(key)s AND last_seq = %(last_seq)s AND owner IS NULL
    RETURNING key
), emptied AS (
    DELETE FROM callboard_events WHERE session = (SELECT key FROM gone)
), noted AS (
    INSERT INTO callboard_deletions SELECT %(hash)s, clock_timestamp() FROM gone
    ON CONFLICT (id) DO UPDATE SET at = excluded.at
)
SELECT key FROM gone
"""

DELETIONS = """
SELECT asked.id, CASE WHEN EXISTS (SELECT FROM callboard_sessions s WHERE s.id = asked.id)
    THEN extract(epoch FROM clock_timestamp() - at)::float8
END FROM unnest(%(ids)s::text[], %(hashes)s::text[]) AS asked (id, hash)
JOIN callboard_deletions d ON d.id = hash
"""

OTHER_HOSTS = """
SELECT address FROM callboard_hosts WHERE address <> %(own)s AND expires_at > clock_timestamp()
"""

HOLDERS = """
SELECT s.id, address, coalesce(token, 0), last_seq
FROM callboard_sessions s LEFT JOIN callboard_hosts h ON h.id = owner
WHERE s.id = ANY (%(ids)s::text[])
"""

# Ties are shuffled, so that hosts which look at the same moment share them out; but only among the
# first `pool` of each carrier, so that a large backlog is not read whole each time.
# A last row of nulls says that some sessions are yet to be refolded.
DUE = """
(
    SELECT id, due_at, last_seq FROM unnest(%(carriers)s::text[]) AS c (name), LATERAL (
        SELECT id, due_at, last_seq FROM callboard_sessions
        WHERE carrier = name AND due_at <= greatest(%(until)s::float8, 0)
          AND (%(excluding)s::jsonb ->> id) IS DISTINCT FROM last_seq::text
        ORDER BY due_at LIMIT %(pool)s
    ) AS soonest
    ORDER BY due_at, random() LIMIT %(limit)s
) UNION ALL (
    SELECT NULL, NULL, NULL FROM callboard_sessions WHERE refold_rank < 2
    ORDER BY refold_rank LIMIT 1
)
"""

PARK = """
UPDATE callboard_sessions SET busy = false, imported = false, token = NULL
WHERE id = %(id)s AND owner IS NULL RETURNING key
"""
