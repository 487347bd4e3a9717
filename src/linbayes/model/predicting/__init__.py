"""What is asked of a model for new rows, and its answer for each."""
