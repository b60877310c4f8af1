"""`ti.graph`, whose launches pass by every other hook."""

from collections.abc import Callable, Iterator
from typing import Any

from taichi.graph._graph import Graph, GraphBuilder, Sequential

from ti_adstack.host.patches import Patches

# Kernels, each with its arguments. None if the graph was built while nobody was looking.
GraphCalls = list[tuple[Any, list[Any]]] | None


def attach(run_graph: Callable[[GraphCalls, Callable[[], None]], None], patches: Patches) -> None:
    """`run_graph(calls, run)` is called in place of `run`."""

    def begin(original: Callable[..., None], builder: Any, *args: Any) -> None:
        original(builder, *args)
        builder.adstack_nodes = []

    def dispatch(original: Callable[..., None], builder: Any, kernel: Any, *symbols: Any) -> None:
        original(builder, kernel, *symbols)
        getattr(builder, "adstack_nodes", []).append((kernel, symbols))

    def append(original: Callable[..., None], builder: Any, sequence: Any) -> None:
        original(builder, sequence)
        getattr(builder, "adstack_nodes", []).append(getattr(sequence, "adstack_nodes", None))

    def compile(original: Callable[..., Any], builder: Any) -> Any:
        graph = original(builder)
        graph.adstack_nodes = list(_flattened(getattr(builder, "adstack_nodes", None)))
        return graph

    def run(original: Callable[..., None], graph: Any, values: dict[str, Any]) -> None:
        nodes = getattr(graph, "adstack_nodes", [None])
        is_known = all(node and all(getattr(symbol, "name", None) in values for symbol in node[1]) for node in nodes)
        calls = (
            [(kernel, [values[symbol.name] for symbol in symbols]) for kernel, symbols in nodes] if is_known else None
        )
        run_graph(calls, lambda: original(graph, values))

    for builder in (GraphBuilder, Sequential):
        patches.around(builder, "__init__", begin)
        patches.around(builder, "dispatch", dispatch)
    patches.around(GraphBuilder, "append", append)
    patches.around(GraphBuilder, "compile", compile)
    patches.around(Graph, "run", run)


def _flattened(nodes: list | None) -> Iterator[Any]:
    for node in [None] if nodes is None else nodes:
        yield from _flattened(node) if isinstance(node, list) else [node]
