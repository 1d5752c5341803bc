"""`KNNClassifier` and `KNNRegressor`, which preprocess any table and tune their own settings.

`estimators` declares the two classes, and `base` implements their methods. `training` produces the immutable
`KNNState` of `fitted_state`, with the help of `tuning`, and `streaming` adds the rows of `partial_fit` to it.
"""
