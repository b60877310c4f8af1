"""The intermediate representation: typed scalar SSA with nested regions. It knows nothing of Taichi."""
