"""Classifiers with a Gaussian density for each class, and their geometry."""
