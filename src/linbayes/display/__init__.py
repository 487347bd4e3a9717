"""Results as people read them. Both the estimators and the formula models use this."""
