"""Sparse Jacobians and Hessians of whole functions.

`transcript.py` notes what a function launches. `linearisation.py` has each launch write out its blocks, `graph.py`
chains them, and `assembly.py` adds up the second derivatives. These modules import SciPy.
"""
