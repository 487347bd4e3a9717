"""A response may be censored, a count of trials or a logarithm, and each has a file here."""
