"""Each kind of term has a file here. `kinds.py` lists those that a formula calls by name."""
