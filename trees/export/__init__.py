"""Export of trees and forests to ONNX. Its modules import the optional package `onnx`, so import them lazily.

`onnx_model.export_onnx` is the entry point. The graph has three stages:

1. `inputs` declares the inputs, and converts each to the numbers that splits compare.
2. `ensembles` finds each row's leaves with `TreeEnsemble` operators, and averages their values.
3. `onnx_model` converts the means to the outputs.
"""
