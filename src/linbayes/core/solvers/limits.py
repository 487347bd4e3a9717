"""Where the best penalty lies: inside its range, or at one of its two limits."""

AT_LIMIT = "penalty_at_limit"
"""The name of the statistic, which has one of the values below."""

NO_PENALTY, INTERIOR, INFINITE_PENALTY = -1, 0, 1
