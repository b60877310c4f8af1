"""Forward-mode differentiation.

A program is copied, and each value that moves gains a tangent beside it. `sweep.py` has the two ways in.
"""
