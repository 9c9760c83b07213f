"""Remembers every id that a session has used, in a few bytes each, so that memory stays flat."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

_BUCKETS = 64


class IdIndex:
    """Maps an id, by its 64-bit hash, to `width` numbers."""

    def __init__(self, width: int = 0) -> None:
        self._stride = 1 + width
        self._buckets: dict[int, array[int]] = {}

    def add(self, key: str, *numbers: int) -> None:
        code = _hash(key)
        if (rows := self._buckets.get(code % _BUCKETS)) is None:
            rows = self._buckets[code % _BUCKETS] = array("q")
        rows.extend((code, *numbers))

    def get(self, key: str) -> Sequence[int] | None:
        code = _hash(key)
        rows = self._buckets.get(code % _BUCKETS, ())
        if code not in (codes := rows[:: self._stride]):
            return None
        start = codes.index(code) * self._stride
        return rows[start + 1 : start + self._stride]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self.get(key) is not None


def _hash(key: str) -> int:
    """Python's own differs between processes, and a bookmark takes an index to another."""
    digest = blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
