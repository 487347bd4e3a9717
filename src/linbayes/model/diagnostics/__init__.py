"""The checks of `diagnose` find where the rows show that a model is wrong."""
