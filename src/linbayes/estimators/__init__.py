"""Thin scikit-learn adapters over the core. Nothing else imports scikit-learn."""
