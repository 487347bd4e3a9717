"""Missing predictors: multiple imputation in fitting, and averaging over them in new rows."""
