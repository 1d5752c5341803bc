"""Distance metrics: row transforms and the distance kernels that follow them.

A metric (`metric`) is a transform of the rows, such as normalization or whitening, followed by one of a few
distance kernels (`distance`). Backends search the transformed rows with the kernel, but store the rows from
before the transform (`transforms`).

"Adding a metric" in docs/architecture.md lists the files to change for a new one.
"""
