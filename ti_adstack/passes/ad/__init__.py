"""Differentiation: the rule of each operation, the plan for each loop, and the sweeps that apply them."""
