"""A torch network learns to throw a ball at a target, through a Taichi kernel that flies it against air drag."""

import argparse

import taichi as ti
import torch

import ti_adstack

STEPS, DT, GRAVITY, DRAG = 100, 0.01, 9.8, 0.1

Vectors = ti.types.ndarray(dtype=ti.math.vec2, ndim=1)


@ti.kernel
def fly(throws: Vectors, ends: Vectors):
    for i in throws:
        position, velocity = ti.math.vec2(0.0), throws[i]
        for _ in range(STEPS):
            velocity -= DT * (ti.math.vec2(0.0, GRAVITY) + DRAG * velocity.norm() * velocity)
            position += DT * velocity
        ends[i] = position


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="fewer and smaller batches")
    options = parser.parse_args()
    iterations, batch = (100, 32) if options.small else (1000, 512)

    ti.init(arch=ti.cpu)
    torch.manual_seed(0)
    flight = ti_adstack.torch_function(fly)
    network = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.02)

    for iteration in range(iterations + 1):
        targets = 4 * torch.rand(batch, 2) - 2
        # A shape in place of a tensor stands for zeros. What the kernel writes comes back as the result.
        ends = flight(5 * network(targets), targets.shape)
        loss = (ends - targets).square().sum(dim=1).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if iteration % (iterations // 10) == 0:
            print(f"iteration {iteration}: loss {loss.item():.5f}")


if __name__ == "__main__":
    main()
