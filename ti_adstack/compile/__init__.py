"""A kernel's compiled forms. Each is made once, at the widest level where it holds."""
