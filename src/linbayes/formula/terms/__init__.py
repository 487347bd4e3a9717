"""One file a kind of term. `kinds.py` lists those that a formula calls by name."""
