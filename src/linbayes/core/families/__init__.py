"""Densities and links: how a response scatters about its linear predictor. One file a family."""
