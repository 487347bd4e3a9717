"""A formula is joined to a fit here, which then predicts, is checked and is saved."""
