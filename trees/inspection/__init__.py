"""Explanations, rules, SHAP values and plots of fitted models."""
