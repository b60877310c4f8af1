"""Gradients through a solver, by the implicit function theorem.

If r(x, p) = 0, then the gradient of p is -(dr/dp)^T l, where (dr/dx)^T l is the gradient of x.

`block.py` puts a solve on a Tape, `equations.py` linearises it, `unknowns.py` tells the free elements from those that
were held, and `systems.py` finds l.
"""
