import itertools

import pytest

from callboard.postgres import PostgresStore


@pytest.fixture
def replica(host, url, home):
    """Starts a Harness on the test's database, with a home folder of its own."""
    numbers = itertools.count()

    async def start(model=None, *, lease=10, adopt=True, via=url, **options):
        store = PostgresStore(via, lease=lease, adopt=adopt)
        return await host(model, store=store, home_dir=home / str(next(numbers)), **options)

    return start
