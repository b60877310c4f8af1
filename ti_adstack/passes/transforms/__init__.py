"""Rewrites of a program that keep its meaning, or that split off a part of its work."""
