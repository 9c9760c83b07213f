"""Sessions in PostgreSQL, shared by any number of hosts."""

try:
    from callboard.postgres.store import PostgresStore
except ModuleNotFoundError as error:
    if error.name != "psycopg":
        raise
    raise ModuleNotFoundError(
        "PostgreSQL needs its extra: pip install 'callboard[postgres]'", name=error.name
    ) from None

__all__ = ["PostgresStore"]
