"""Writes a scheduled program as an ordinary Taichi kernel, for any device that Taichi runs on."""
