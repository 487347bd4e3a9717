"""A small closed formula language, and the design matrix that it describes. Nothing is executed."""
