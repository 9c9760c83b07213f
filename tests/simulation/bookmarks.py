"""Has bookmarks made every few events, meddles with them, and checks each use against the log."""

import random
from collections import defaultdict

from callboard.actors.state.fold import Fold
from callboard.storage import jsonl, scan
from tests.support.folds import difference

SHARE = 1 / 8  # of the runs


class Bookmarks:
    def __init__(self, seed, disk, referee):
        self._rng = random.Random(f"bookmarks {seed}")
        self._disk, self._referee = disk, referee
        self._made = defaultdict(list)  # all that each session has had, in any home
        self._seen = set()  # folders

    def replacements(self):
        if self._rng.random() >= SHARE:
            return {}
        restore, save = scan.Scan.restore, scan.Scan.save
        replay, fold = jsonl.JsonlFile.replay, jsonl.fold

        def restoring(reader, *args):
            self._meddle(reader._folder)
            restore(reader, *args)

        def saving(reader, found):
            folder = reader._folder
            is_durable = reader._size <= len(self._disk.durable(folder.parents[1], folder.name))
            self._referee.require(is_durable, f"{folder.name}'s bookmark is ahead of its log")
            save(reader, found)
            self._made[folder.name].append((folder / scan.NAME).read_bytes())

        def replaying(file, visit, found):
            result = replay(file, visit, found)
            self._check(file.folder, found)
            return result

        def folding(folder, until, holder, stop, **options):
            found = fold(folder, until, holder, stop, **options)
            self._check(folder, found)
            return found

        return {
            "callboard.storage.bookmarks.LONG": self._rng.choice((3, 10, 20)),
            "callboard.storage.bookmarks.FEW": 1,
            "callboard.storage.scan.Scan.restore": restoring,
            "callboard.storage.scan.Scan.save": saving,
            "callboard.storage.jsonl.JsonlFile.replay": replaying,
            "callboard.storage.jsonl.fold": folding,
        }

    def _meddle(self, folder):
        """The disk carries no bookmark over a death, so one in a new home is put there now."""
        rng, path, is_new = self._rng, folder / scan.NAME, folder not in self._seen
        self._seen.add(folder)
        if not (made := self._made[folder.name]):
            return
        data, anothers = made[-1], rng.choice([*filter(None, self._made.values())])[-1]
        at = int(rng.random() ** 3 * len(data))
        if rng.random() < 0.2:
            self._referee.counts["bookmarks meddled with"] += 1
            flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
            torn = data[:at].ljust(rng.choice((0, len(data))), b"\0")
            path.write_bytes(data := rng.choice((b"", flipped, torn, rng.choice(made), anothers)))
            if not data:
                path.unlink()
        elif is_new:
            path.write_bytes(data)

    def _check(self, folder, found):
        if found and found.skipped:
            self._referee.counts["folds from a bookmark"] += 1
            full = Fold(folder.name)
            for record in jsonl.records_in(folder):
                if record.seq <= found.last_seq:
                    full.apply(record.event)
            where = difference(found, full)
            self._referee.require(not where, f"{folder.name}'s bookmark is not its log: {where}")
