"""Writes out a kernel's derivatives as small dense blocks, for sparse Jacobians and Hessians.

A block is what one run of a region computes: an iteration, a trip of an inner loop, or an arm of a branch. Its inputs
are the values that were loaded, and its outputs those that are written or handed on. Each such value is a variable with
a number, which travels beside it: in registers, and through memory in the array of holders.

`regions.py` finds the blocks, `functions.py` differentiates one, and `programs.py` writes the programs.
"""
