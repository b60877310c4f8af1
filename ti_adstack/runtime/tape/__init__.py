"""Makes a Tape right when launches overwrite what adjoints need, within the memory budget."""
