import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from actfeed_server.memory.budget import Budget
from actfeed_server.memory.chunks import Want
from actfeed_server.memory.pool import Pool
from actfeed_storage.format.arrays import ArrayInfo


def leased(budget, tenant, nbytes, ahead=False):
    if lease := budget.lease(tenant, [], nbytes, ahead=ahead):
        budget.exit(lease)
    return lease


def test_a_newcomer_takes_read_ahead_first_and_a_current_lease_only_for_its_fair_share():
    budget = Budget(1000)
    hog, newcomer = budget.add_tenant(0), budget.add_tenant(1)
    current, ahead = leased(budget, hog, 600), leased(budget, hog, 400, ahead=True)
    assert not leased(budget, newcomer, 400, ahead=True)
    assert not leased(budget, newcomer, 501)
    budget.end(leased(budget, newcomer, 400))
    assert (budget.enter(ahead), current.ended_at) == (False, None)
    assert leased(budget, newcomer, 500)
    assert not budget.enter(current)


def test_a_hold_keeps_an_ended_lease_until_its_memory_is_needed():
    budget = Budget(1000)
    lease = budget.lease(tenant := budget.add_tenant(0), [], 1000, ahead=False)
    lease.contents = "rows"
    budget.hold(lease)
    budget.exit(lease)
    budget.end(lease)
    assert not leased(budget, tenant, 1000, ahead=True)
    assert lease.contents == "rows"
    assert leased(budget, tenant, 1000)
    assert (budget.enter(lease), lease.contents) == (False, None)
    budget.let_go(lease)
    assert budget.usage().staged == 1000


def test_a_feed_gets_its_share_while_other_leases_keep_ending():
    budget, churning, stop = Budget(1000), threading.Event(), threading.Event()
    hog, busy, newcomer = map(budget.add_tenant, range(3))

    def churn():
        """At every moment it has a lease that has ended, and has not yet been left."""
        last = budget.lease(busy, [], 0, ahead=False)
        while not stop.wait(0.005):
            budget.end(last)
            following = budget.lease(busy, [], 0, ahead=False)
            budget.end(following)
            budget.exit(last)
            last = following
            churning.set()
        budget.exit(last)

    leased(budget, hog, 1000)
    with ThreadPoolExecutor(2) as threads:
        threads.submit(churn)
        try:
            assert churning.wait(20)
            assert threads.submit(budget.lease, newcomer, [], 300, ahead=False).result(20)
        finally:
            stop.set()


def test_chunks_that_were_looked_up_before_are_found_where_they_are_now():
    info = ArrayInfo("x", "uint8", (8,), 4)
    pool, want = Pool("x", info, 4, threading.Lock()), Want("x", info, 100, np.array([3, 5]))
    assert want.slots_in(pool).tolist() == [-1, -1]
    pool.assign(np.array([2, 5]))
    want.slots_in(pool)[:] = 9  # Its callers fill in the slots that are missing.
    assert want.slots_in(pool).tolist() == [-1, 1]
    pool.evict(np.array([1]))
    assert want.slots_in(pool).tolist() == [-1, -1]
