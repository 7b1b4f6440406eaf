"""The Nice that puts a requeued job first, which the job-submit filter must know by its value alone."""

BOOST = 1_000_000_000
# Every boost lies this close to -BOOST. So no Nice of a user's own can disguise it, and an admin's is not taken for it.
BOOST_SPREAD = 1_000_000


def boosted(own_nice: int) -> int:
    """A job that an admin has put further ahead than any boost stays there."""
    return min(own_nice, max(-BOOST_SPREAD, min(own_nice, BOOST_SPREAD)) - BOOST)
