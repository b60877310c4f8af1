"""The implementations that are compared."""

LABELS = {
    "ti_adstack": "ti_adstack",
    "deterministic": "deterministic",
    "frozen": "frozen",
    "stock": "stock Taichi",
    "by_hand": "hand-written",
    "quadrants": "Quadrants",
    "jax": "JAX",
}
OURS = ("ti_adstack", "deterministic", "frozen")
OPTIONAL = ("quadrants", "jax")  # named as their packages are; they may live in another environment


def environment(peer, arch):
    return {
        "BENCHMARK_LANGUAGE": "quadrants" if peer == "quadrants" else "taichi",
        "JAX_PLATFORMS": arch,
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
