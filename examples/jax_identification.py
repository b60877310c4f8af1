"""JAX finds the stiffness and the damping of a chain of masses, from where three starts came to be."""

import argparse

import jax
import jax.numpy as jnp
import taichi as ti

import ti_adstack

DT = 0.05


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a shorter chain")
    count = 8 if parser.parse_args().small else 256

    ti.init(arch=ti.cpu)
    x, v = (ti.field(ti.f32, count, needs_grad=True) for _ in range(2))
    material = ti.Vector.field(2, ti.f32, (), needs_grad=True)

    @ti.kernel
    def step():
        for i in range(1, count - 1):
            stiffness, damping = material[None]
            v[i] += DT * (stiffness * (x[i - 1] - 2 * x[i] + x[i + 1]) - damping * v[i])
        for i in x:
            x[i] += DT * v[i]

    def simulate(steps):
        v.fill(0)  # JAX takes the function to be pure, so it starts from its inputs alone
        for _ in range(steps):
            step()

    rollout = ti_adstack.jax_function(simulate, inputs=[x, material], outputs=[x])
    starts = jax.random.normal(jax.random.key(0), (3, count))

    def ends(material):
        return jax.vmap(lambda start: rollout(start, material, 20))(starts)

    observed = ends(jnp.array([2.0, 0.5]))

    @jax.jit
    def descend(guess):
        loss, gradient = jax.value_and_grad(lambda guess: jnp.mean((ends(guess) - observed) ** 2))(guess)
        return guess - 3 * gradient, loss

    guess = jnp.array([1.0, 1.0])
    for iteration in range(41):
        guess, loss = descend(guess)
        if iteration % 10 == 0:
            print(f"iteration {iteration}: loss {loss:.2e}, stiffness {guess[0]:.3f}, damping {guess[1]:.3f}")


if __name__ == "__main__":
    main()
