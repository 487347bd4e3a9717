"""The mathematics: NumPy and SciPy only, with no tables, files or scikit-learn."""
