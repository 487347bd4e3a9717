"""The factor of series that share their times, and whose many states are read by few numbers."""
