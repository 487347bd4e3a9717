"""This package answers the questions to a fit that take more than its posterior."""
