"""The model file: its envelope, its schema and the migrations from earlier formats."""
