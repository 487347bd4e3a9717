"""Subjects whose follow-up is written as several spans of time."""
