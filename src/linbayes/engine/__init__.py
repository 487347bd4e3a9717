"""Where parts of the data live and how work is spread over them. It knows no statistics."""
