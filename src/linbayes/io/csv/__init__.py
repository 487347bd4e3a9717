"""A text file is decoded, its dialect is found, and its rows are parsed into cells."""
