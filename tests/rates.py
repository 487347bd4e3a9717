"""Binomial bounds, from both sides, for simulations of coverage and of a test's size."""

import numpy as np
from scipy import stats

# More trials than this would narrow the bounds past 93% to 97%, which is near enough to 95%.
_MOST_TRIALS = 850


def holds(table, truth, prefix="", closed=True):
    """Return whether each row's interval holds the truth. Unless `closed`, its ends don't count."""
    lower, upper = (np.asarray(table[prefix + end]) for end in ("lower", "upper"))
    truth, below = np.asarray(truth), np.less_equal if closed else np.less
    return below(lower, truth) & below(truth, upper)


def _independent_trials(shares):
    """Return how many independent intervals would give the mean share its standard error."""
    mean, variance = shares.mean(), shares.var()
    worth = mean * (1 - mean) / variance if variance > 1e-12 else np.inf
    return round(min(len(shares) * worth, _MOST_TRIALS))


def _share_and_bounds(held, level, confidence):
    shares = np.array([np.mean(each) for each in held])
    trials = _independent_trials(shares)
    low, high = np.array(stats.binom.interval(confidence, trials, level)) / trials
    assert high < 1, f"{trials} trials can't tell {level:.0%} from 100%: add some, or ask for 80%"
    return shares.mean(), low - 1e-12, high + 1e-12


def assert_covers(held, level=0.95, *, strictly=None, confidence=0.99):
    """Require the nominal coverage, from a simulation that is large enough to rule out 100%.

    `held` has an entry for each independent fit: whether its interval held the truth, or that for
    several intervals, or their share. Those of one fit err together, so they count for less.
    An interval for a count must cover too often with its ends, and too seldom without them.
    `strictly` then says what was held without the ends.
    """
    share, low, high = _share_and_bounds(held, level, confidence)
    print(f"{share:.1%} of {level:.0%} intervals held, in {len(held)} simulations")
    assert low <= share, f"{share:.1%} were covered, and the least is {low:.1%}"
    if strictly is not None:
        share, _, high = _share_and_bounds(strictly, level, confidence)
    assert share <= high, f"{share:.1%} were covered, and the most is {high:.1%}"
