"""A formula joined to a fit: fitting, predicting, updating, comparing, saving and loading."""
