"""Drop-in replacements for scikit-learn's neighbor estimators."""
