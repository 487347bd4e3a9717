"""`Model`, `fit`, `compare` and `load`, which stand above the plots and the report."""
