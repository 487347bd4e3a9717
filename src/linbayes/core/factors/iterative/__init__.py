"""The factor for large crossed groupings, which solves by conjugate gradients."""
