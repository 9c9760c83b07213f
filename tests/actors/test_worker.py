import asyncio

import pytest

from callboard.actors.worker import Worker
from tests.support import never


@pytest.mark.parametrize(("is_closed", "count"), [(False, 2), (True, 1)])
async def test_a_start_is_not_lost_on_a_task_that_is_being_cancelled(is_closed, count):
    async def work():
        runs.append(asyncio.current_task())
        if len(runs) == 1:
            await never().wait()

    worker, runs = Worker(work), []
    worker.start()
    await asyncio.sleep(0)
    runs[0].cancel()  # as a loop that ends does
    worker.start()
    if is_closed:
        worker.cancel()
    await asyncio.wait(runs)
    await worker.wait()
    assert len(runs) == count
