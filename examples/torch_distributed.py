"""A controller learns to swing pendulums to a target. Each process simulates its own share of the scenes.

torchrun --standalone --nproc-per-node 2 examples/torch_distributed.py
"""

import argparse
import os

import taichi as ti
import torch
import torch.distributed as dist

import ti_adstack

DT, MOVES, STEPS = 0.02, 5, 10  # the controller acts before each move, which is so many steps


@ti.data_oriented
class Pendulums:
    def __init__(self, count):
        self.state = ti.Vector.field(2, ti.f32, count, needs_grad=True)  # an angle and its rate
        self.torque = ti.field(ti.f32, count, needs_grad=True)

    @ti.kernel
    def step(self):
        for i in self.state:
            angle, rate = self.state[i]
            rate += DT * (self.torque[i] - 9.8 * ti.sin(angle))
            self.state[i] = [angle + DT * rate, rate]

    def move(self):
        for _ in range(STEPS):
            self.step()


class Controller(torch.nn.Module):
    def __init__(self, count):
        super().__init__()
        self.policy = torch.nn.Sequential(torch.nn.Linear(3, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
        world = Pendulums(count)
        self.move = ti_adstack.torch_function(world.move, inputs=[world.state, world.torque], outputs=[world.state])

    def forward(self, targets):
        """The loss."""
        state = torch.zeros(len(targets), 2)
        for _ in range(MOVES):
            torque = 5 * self.policy(torch.cat([state, targets[:, None]], dim=1))
            state = self.move(state, torque[:, 0])
        return (state[:, 0] - targets).square().mean()


def train(rank, world_size, options):
    iterations, share = (30, 8) if options.small else (300, 256)
    ti.init(arch=ti.cpu)
    torch.manual_seed(0)  # every process draws the whole batch, and takes its share
    controller = Controller(share)
    model = torch.nn.parallel.DistributedDataParallel(controller)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)

    for iteration in range(iterations + 1):
        targets = 2 * torch.rand(world_size, share) - 1
        loss = model(targets[rank])
        optimiser.zero_grad()
        loss.backward()  # which averages the gradients of all processes
        if options.save and rank == iteration == 0:
            parameters = list(controller.parameters())
            torch.save((targets.flatten(), parameters, [parameter.grad for parameter in parameters]), options.save)
        optimiser.step()
        if rank == 0 and iteration % (iterations // 10) == 0:
            print(f"iteration {iteration}: loss {loss.item():.5f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="fewer and smaller batches")
    parser.add_argument("--init-method", default="env://", help="how the processes meet, without torchrun")
    parser.add_argument("--save", help="a file for the first batch, with the first weights and their gradients")
    options = parser.parse_args()

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", options.init_method, rank=rank, world_size=world_size)
    train(rank, world_size, options)
    dist.barrier()  # no process leaves while another still has work with it
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
