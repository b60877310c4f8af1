"""The kernel language as `ti`: Taichi, or its fork Quadrants in that peer's process, so both run the same source."""

import importlib
import os

from suite.peers import OURS

ti = importlib.import_module(os.environ.get("BENCHMARK_LANGUAGE", "taichi"))


def start(peer, arch, hook_options=None, **config):
    """Initialises the language for a peer, by default with no disk cache."""
    if peer in OURS:
        import ti_adstack

        backend = os.environ.get("BENCHMARK_BACKEND", "auto")
        ti_adstack.install(backend=backend, deterministic=peer == "deterministic", **(hook_options or {}))
    if peer == "quadrants":
        config.update(ad_stack_experimental_enabled=True, src_ll_cache=False)
    ti.init(**{"arch": getattr(ti, arch), "enable_fallback": False, "offline_cache": False, **config})
