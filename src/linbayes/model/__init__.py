"""A formula joined to a fit: fitting, predicting, checking, questions and the model file."""
