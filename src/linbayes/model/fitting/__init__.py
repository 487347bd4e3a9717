"""From a formula and a table to the state of a fitted model."""
