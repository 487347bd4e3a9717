"""A model is scored on labelled rows, which it may have been refitted without."""
