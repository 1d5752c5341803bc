"""Reading and writing of model files, whose format docs/saving.md defines.

A model serializes its state as nested dicts, lists, arrays and plain values. `json_codec` converts that state
to JSON, and `archive` stores the JSON and the arrays in a ZIP file. When it is loaded, a model reads each
field through a `FieldReader`, which validates every value that it returns.
"""
