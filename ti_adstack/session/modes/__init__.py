"""Modes in which each launch stands for another: one with tangents, or one with a derivative inside a Tape."""
