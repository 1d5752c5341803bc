"""Predictions, decision paths and quantiles of an ensemble."""
