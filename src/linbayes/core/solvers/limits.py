"""The codes that say whether a chosen penalty lies inside its range, or at one of its limits."""

AT_LIMIT = "penalty_at_limit"
"""The name of the statistic, which has one of the values below."""

NO_PENALTY = -1  # the error out of sample is least with no penalty at all
INTERIOR = 0
INFINITE_PENALTY = 1  # it is least with every slope shrunk to zero
