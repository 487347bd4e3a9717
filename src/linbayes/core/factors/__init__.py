"""The factor of a posterior precision: its protocol, and the only code that knows its blocks."""
