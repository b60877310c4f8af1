"""The numbers of each rollout, in NumPy. `scale` multiplies the parallel work; 0 gives a short run, for tests."""

import numpy as np


def springs(scale):
    rows, columns, rng = 8 * scale or 3, 8, np.random.default_rng(1)
    index = np.arange(rows * columns).reshape(rows, columns)
    pairs = [(index[1:], index[:-1]), (index[:, 1:], index[:, :-1]), (index[1:, 1:], index[:-1, :-1])]
    ends = np.concatenate([np.stack([a.ravel(), b.ravel()], 1) for a, b in pairs])
    home = np.stack(np.divmod(index.ravel(), columns), 1).astype(float)
    rest = np.linalg.norm(home[ends[:, 0]] - home[ends[:, 1]], axis=1) * rng.uniform(0.9, 1.1, len(ends))
    return {"home": home, "ends": ends, "rest": rest, "steps": 1000 if scale else 10, "dt": 0.01}


def policy(scale):
    rng = np.random.default_rng(2)
    start, w1, w2 = rng.uniform(-1, 1, (64 * scale or 19, 2)), rng.normal(0, 0.5, (32, 3)), rng.normal(0, 0.2, 32)
    return {"start": start, "w1": w1, "w2": w2, "steps": 300 if scale else 10, "dt": 0.01}


def wave(scale):
    rng = np.random.default_rng(3)
    i, j = np.meshgrid(np.linspace(-1, 1, 256 * scale or 19), np.linspace(-1, 1, 256), indexing="ij")
    pulse, speed = np.exp(-60 * (i * i + j * j)), rng.uniform(0.15, 0.25, i.shape)
    return {"pulse": pulse, "speed": speed, "steps": 200 if scale else 10}


def mpm(scale):
    """Lengths are in cells. The particles are in random order."""
    rng, cells = np.random.default_rng(4), (64 * scale or 32, 64)
    x = rng.uniform(0, 1, (8192 * scale or 301, 2)) * np.subtract(cells, 24) + 12
    return {"x": x, "v": np.sin(x[:, ::-1] / 6), "cells": cells, "steps": 100 if scale else 4, "dt": 0.02}
