"""The public tree and forest estimators."""
