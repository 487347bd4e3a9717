"""How a response scatters about its linear predictor. One file a family."""
