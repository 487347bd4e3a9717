"""The kinds of response, each of which says how it is predicted, scored, checked and told of."""
