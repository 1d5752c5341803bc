"""Forests that select their own hyperparameters, correct their own bias and calibrate their probabilities.

`fit_tuned_forest` in `training` runs these steps, on one preprocessed table:

1. `pilots` selects the hyperparameters by the out-of-bag loss of small forests.
2. `stages` grows a forest on the targets, and then forests on the out-of-bag residuals (I. Ghosal and
   G. Hooker, "Boosting Random Forests to Reduce Bias", 2021).
3. `calibration` fits a classifier's probabilities, and `intervals` a regressor's quantiles.

Out-of-bag rows cannot validate a later stage, because a row's target has entered its neighbors' residuals.
The trees are therefore divided into *chains*. A chain excludes one fold of the rows from all its stages, and
computes its residuals from its own trees only, so that fold is independent of the whole chain. The model is
the mean of the chains, which makes it no more expensive than a single chain with all the trees.
"""
