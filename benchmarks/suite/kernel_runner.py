"""A workload's gradient from its kernels: by the language's autodiff, or by the hand-written adjoint."""

from suite import kernels
from suite.language import start, ti


class KernelRunner:
    version = ".".join(map(str, ti.__version__))
    sync = staticmethod(ti.sync)

    def __init__(self, workload, problem, peer, arch):
        start(peer, arch, **({"ad_stack_size": problem.ad_stack_size} if peer == "stock" else {}))
        self._workload = getattr(kernels, workload)(*problem.inputs, **problem.constants)
        self._seeds = problem.seeds
        self.backward = self._workload.by_hand if peer == "by_hand" else self._backward

    def forward(self):
        for kernel, *arguments in self._workload.launches:
            kernel(*arguments)

    def _backward(self):
        for kernel, *arguments in reversed(self._workload.launches):
            kernel.grad(*arguments)

    def seed(self):
        """Needed before every backward pass, because a store consumes its element's gradient."""
        for field in (*self._workload.inputs, *self._workload.intermediates):
            field.grad.fill(0)
        for field, seed in zip(self._workload.outputs, self._seeds, strict=True):
            field.grad.from_numpy(seed)

    def gradients(self):
        return [field.grad.to_numpy() for field in self._workload.inputs]
