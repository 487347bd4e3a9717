"""This package turns predictions into actions, and scores both."""
