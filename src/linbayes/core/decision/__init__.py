"""From predictions to actions, and the scores that judge both."""
