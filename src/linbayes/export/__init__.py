"""One small tree of arithmetic on a row, and the SQL and Python that are written from it."""
