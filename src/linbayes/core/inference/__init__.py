"""Questions to a fit that take more than its posterior."""
