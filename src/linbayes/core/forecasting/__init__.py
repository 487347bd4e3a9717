"""Forecasts of one series at a time, by a Kalman filter at many values of the hyperparameters."""
