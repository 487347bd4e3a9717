"""The model file: its envelope, its records by subject, and the migrations from earlier formats."""
