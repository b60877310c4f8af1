"""Finds how stiff a piece of cloth is from its motion, with no derivative written by hand.

Each time step is backward Euler: it minimises one energy by Newton's method, with the matrix from `ti_adstack.hessian`.
`ti_adstack.implicit` then differentiates the step from that same energy, whatever the solver did.
The picture needs Pillow.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import taichi as ti
from PIL import Image, ImageDraw
from scipy.optimize import minimize
from scipy.sparse.linalg import spsolve

import ti_adstack

DT, GRAVITY = 0.04, 9.8
TRUE, GUESS = np.log([60.0, 1.5]), np.log([8.0, 12.0])  # the stiffness against stretching, and against shearing


@ti.data_oriented
class Cloth:
    """A square that is held at two corners, and falls from the horizontal."""

    def __init__(self, side, steps):
        self.side, self.steps = side, steps
        u, v = np.meshgrid(*[np.linspace(0, 1, side)] * 2, indexing="ij")
        self.rest = np.stack([u, v, 0 * u], axis=-1).reshape(-1, 3)
        grid = np.arange(side**2).reshape(side, side)
        pairs = [(grid[:-1], grid[1:]), (grid[:, :-1], grid[:, 1:])]
        pairs += [(grid[:-1, :-1], grid[1:, 1:]), (grid[:-1, 1:], grid[1:, :-1])]
        springs = np.array([(a, b, k // 2) for k, ends in enumerate(pairs) for a, b in np.broadcast(*ends)], np.int32)
        self.is_pinned = np.isin(grid.ravel(), grid[[0, -1], 0])

        self.x, self.old, self.coasting = (ti.Vector.field(3, float, side**2, needs_grad=True) for _ in range(3))
        self.log_stiffness = ti.field(float, 2, needs_grad=True)
        self.energy, self.loss = (ti.field(float, (), needs_grad=True) for _ in range(2))
        self.springs = ti.Vector.field(3, int, len(springs))  # two points, and the kind
        self.lengths = ti.field(float, len(springs))
        self.observed = ti.Vector.field(3, float, (steps, side**2))
        self.springs.from_numpy(springs)
        self.lengths.from_numpy(np.linalg.norm(self.rest[springs[:, 0]] - self.rest[springs[:, 1]], axis=1))

    @ti.kernel
    def coast(self):
        for i in self.x:
            self.coasting[i] = 2 * self.x[i] - self.old[i] - ti.Vector([0, 0, GRAVITY * DT**2])
            self.old[i] = self.x[i]

    @ti.kernel
    def potential(self):
        for i in self.x:
            self.energy[None] += (self.x[i] - self.coasting[i]).norm_sqr() / (2 * (DT * self.side) ** 2)
        for s in self.springs:
            a, b, kind = self.springs[s]
            stretch = (self.x[a] - self.x[b]).norm() - self.lengths[s]
            self.energy[None] += ti.exp(self.log_stiffness[kind]) * stretch**2 / 2

    @ti.kernel
    def compare(self, step: int):
        for i in self.x:
            self.loss[None] += (self.x[i] - self.observed[step, i]).norm_sqr() / (self.steps * self.side**2)

    def energy_at(self, x):
        self.x.from_numpy(x.reshape(-1, 3))
        with ti.ad.Tape(self.energy):
            self.potential()
        return self.energy[None], self.x.grad.to_numpy().ravel()

    def minimise(self):
        """Newton's method. Far from the minimum the Hessian may be indefinite, and is then projected."""
        x, free = self.x.to_numpy().ravel(), np.flatnonzero(~np.repeat(self.is_pinned, 3))
        energy, gradient = self.energy_at(x)
        while np.abs(gradient[free]).max() > 1e-6:
            for project in (False, True):
                matrix = ti_adstack.hessian(self.potential, loss=self.energy, inputs=[self.x], project=project)
                step = np.zeros_like(x)
                step[free] = -spsolve(matrix[free][:, free], gradient[free])
                if step @ gradient < 0:
                    break
            while (found := self.energy_at(x + step))[0] > energy + 1e-12:
                step /= 2
            x, (energy, gradient) = x + step, found

    def simulate(self, log_stiffness):
        """The frames, the loss and its gradient."""
        self.log_stiffness.from_numpy(log_stiffness)
        self.x.from_numpy(self.rest)
        self.old.from_numpy(self.rest)
        frames = []
        with ti.ad.Tape(self.loss):
            for step in range(self.steps):
                self.coast()
                with ti_adstack.implicit(self.potential, unknowns=[self.x], loss=self.energy, fixed=[self.is_pinned]):
                    self.minimise()
                    frames.append(self.x.to_numpy())
                self.compare(step)
        return np.array(frames), self.loss[None], self.log_stiffness.grad.to_numpy()


def draw(motions, observed, side, path):
    """A row for each motion and a column for each of four moments, over the observed cloth in grey."""
    size, moments = 640, np.linspace(0, len(observed) - 1, 5)[1:].round().astype(int)
    picture = Image.new("RGB", (size * len(moments), size * len(motions)), "white")
    pen, view = ImageDraw.Draw(picture), np.array([[0.8, -0.2], [0.55, 0.3], [0, -0.93]]) * size * 0.42
    for row, (title, frames) in enumerate(motions.items()):
        for column, moment in enumerate(moments):
            pen.text(
                (size * column + 20, size * row + 10), f"{title}, {(moment + 1) * DT:.2f} s", "black", font_size=30
            )
            for points, colour, width in ((observed[moment], "#c4c4c4", 8), (frames[moment], "#1f5fb4", 3)):
                grid = (points @ view + size * np.array([column + 0.32, row + 0.2])).reshape(side, side, 2)
                for line in (*grid, *grid.transpose(1, 0, 2)):
                    pen.line(line.ravel().tolist(), colour, width)
    picture.reduce(2).save(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a coarse cloth and few steps")
    parser.add_argument("--out", type=Path, default=Path("cloth_fit.png"), help="where the picture goes")
    options = parser.parse_args()

    ti_adstack.install()
    ti.init(arch=ti.cpu, default_fp=ti.f64)
    cloth = Cloth(*((3, 5) if options.small else (12, 16)))
    observed = cloth.simulate(TRUE)[0]
    cloth.observed.from_numpy(observed)
    guessed, first_loss, _ = cloth.simulate(GUESS)

    def objective(log_stiffness):
        _, loss, gradient = cloth.simulate(log_stiffness)
        print(f"stiffness {np.exp(log_stiffness).round(3)}: loss {loss:.3e}")
        return loss / first_loss, gradient / first_loss

    found = minimize(objective, GUESS, jac=True, method="L-BFGS-B", bounds=[(-2, 6)] * 2, tol=1e-6).x
    draw({"first guess": guessed, "fitted": cloth.simulate(found)[0]}, observed, cloth.side, options.out)
    error = np.abs(np.exp(found - TRUE) - 1).max()
    print(f"true stiffness {np.exp(TRUE).round(3)}, relative error: {error:.1e}")
    if not error < 0.05:
        sys.exit("The stiffness was not recovered.")


if __name__ == "__main__":
    main()
