"""Forecasts of the series in a table, each of which is fitted by itself."""
