"""Any family with Gaussian priors: the mode, EP, and the search and integral over the scales."""
