"""Hyperparameters, targets and feature values in the form that training reads."""
