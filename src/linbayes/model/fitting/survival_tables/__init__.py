"""Refusing a survival formula that misreads its table, with the formula that reads it right."""
