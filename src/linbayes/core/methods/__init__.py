"""One file a way of fitting, and the registry of their names and options."""
