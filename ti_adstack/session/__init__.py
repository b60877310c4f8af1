"""Follows the user's program through Taichi's hooks: its launches, its Tapes, and its Python between them."""
