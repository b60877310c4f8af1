"""Gradients through `ti.linalg`, with no change to the program.

`hooks.py` takes over its functions while a Tape is open. `operators.py` serves the matrix-free solvers. For sparse
matrices, `builders.py` follows their entries, `matrices.py` their arithmetic, `solvers.py` the solves, and `vectors.py`
the numpy arrays in which those deal.
"""
