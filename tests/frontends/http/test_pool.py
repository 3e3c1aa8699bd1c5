"""Who gets a worker of the web server's."""

import asyncio
import threading

from zerostream.frontends.http.pool import LARGE_BYTES, Pool


def test_large_work_leaves_a_worker_for_small_work_and_is_all_done_in_the_end():
    may_end, begun = threading.Event(), []

    def work(state, text):
        begun.append(len(text))
        assert len(text) == 1 or may_end.wait(60)
        return len(text)

    async def callers():
        pool = Pool(dict, 3)
        large = [asyncio.create_task(pool.run(work, "a" * (LARGE_BYTES + number))) for number in range(6)]
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(pool.run(work, "a"), 30) == 1
            assert len(begun) <= 3
        finally:
            may_end.set()
        assert await asyncio.gather(*large) == [LARGE_BYTES + number for number in range(6)]

    asyncio.run(callers())
