"""Reverse-mode differentiation.

Each region is replayed and then swept backwards, so values live in registers and only loops can need a stack.
"""
