"""From class probabilities to actions, and the scores that judge both."""
