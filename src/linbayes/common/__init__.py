"""Arrays, typed columns, labels, notices and the checks of options are used by every layer."""
