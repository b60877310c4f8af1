"""Predicts how Taichi's autodiff divides a kernel, and from that what it pushes and what it gets wrong.

Taichi differentiates "independent blocks": the largest loop body that itself reads or adds to a gradient field, or the
block around a loop that touches a local from outside. It only reverses the loops around such a block. Whatever is
nested inside one is replayed: run forwards with pushes, then backwards with pops.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Hashable, Iterator

from ti_adstack.capture import trace
from ti_adstack.host.native.findings import Finding, Pattern, Survey
from ti_adstack.host.native.walk import Walk

_surveys: weakref.WeakKeyDictionary[trace.Trace, Survey] = weakref.WeakKeyDictionary()


def survey(source: trace.Trace) -> Survey:
    if source not in _surveys:
        walk = _walk(source)
        blocks = _independent_blocks(source.body, walk)
        replayed = {region for region, nest in walk.nests.items() if not blocks.isdisjoint(nest[:-1])}
        findings = [
            doubt.finding
            for doubt in (*walk.doubts, *walk.outer_uses.values())
            if doubt.region in replayed and doubt.unless_stacked not in walk.stacked
        ]
        pushes = {body: _pushes(body, walk, body in replayed) for body in (source.body, *walk.loops)}
        _surveys[source] = Survey(
            [*walk.refusals, *findings, *_left_out(blocks, replayed, walk)],
            {body: counts for body, counts in pushes.items() if body in replayed},
            sum((counts for body, counts in pushes.items() if body not in replayed), Counter()),
        )
    return _surveys[source]


def _walk(source: trace.Trace) -> Walk:
    """A local may be found to carry a gradient only after it was read, so walk until no more are."""
    active: set[trace.Variable] = set()
    while True:
        count, walk = len(active), Walk(source, active)
        if len(active) == count:
            return walk


def _independent_blocks(root: trace.Body, walk: Walk) -> set[trace.Body]:
    if not any(isinstance(node, trace.For) for node in root.statements):
        return {root}
    around = {region: [body for body in nest if body in walk.loops] for region, nest in walk.nests.items()}
    with_gradients: set[trace.Body] = set()
    for access in walk.accesses:
        if access.action != "store":
            # Once any nested loop has ended, Taichi takes what follows for part of the body that it is judging.
            loops = around[access.nest[-1]]
            with_gradients.update(loops if access.follows_loop else loops[-1:])
    with_loops = {outer for body in walk.loops for outer in around[body][:-1]}
    blocks: set[trace.Body] = set()
    descended: set[trace.Body] = set()
    for body in walk.loops:
        if not descended.issuperset(around[body][:-1]):
            continue
        if body in walk.open_regions and len(around[body]) > 1:
            blocks.add(walk.nests[body][-2])
        elif body in with_gradients or body not in with_loops:
            blocks.add(body)
        else:
            descended.add(body)
    return blocks


def _pushes(body: trace.Body, walk: Walk, is_replayed: bool) -> Counter[Hashable]:
    """Every store is a push. In a loop, so is a declaration, unless the local is only a name for one value."""
    counts: Counter[Hashable] = Counter(walk.hidden_pushes[body])
    for variable, stores in body.assigned.items():
        # The locals that are never seen declared are the hidden ones of an `ndrange`.
        loops = [region for region in walk.declared.get(variable, [body]) if region in walk.loops]
        is_only_a_name = stores == 1 and variable not in walk.tensors and walk.stores[variable] <= 1
        is_declared_again = is_replayed and stores > 0 and loops[-1:] == [body] and not is_only_a_name
        counts[variable] += stores + is_declared_again
    return counts


def _left_out(blocks: set[trace.Body], replayed: set[trace.Body], walk: Walk) -> Iterator[Finding]:
    """What goes wrong because code outside the blocks is neither differentiated nor put in reverse order."""
    for body, loop in walk.loops.items():
        arm = walk.nests[body][-2]
        is_arm_a_block = arm in blocks and arm not in walk.loops and len(walk.nests[arm]) > 1
        if is_arm_a_block and body in walk.open_regions and (arm in walk.open_regions or arm in replayed):
            yield Finding(Pattern.LOOP_IN_BRANCH, loop.where)
        nest = walk.nests[body]
        beside = (o for o in walk.loops if walk.nests[o][1] is nest[1] and o not in nest and body not in walk.nests[o])
        if any(region not in walk.loops for region in nest[1:]) and any(beside):
            yield Finding(Pattern.BRANCHED_SIBLINGS, loop.where)
    kinds = {}
    for access in walk.accesses:
        block = next((region for region in access.nest if region in blocks), None)
        if block is None:
            yield Finding(Pattern.STORE_BESIDE_LOOP, access.where)
        else:
            kinds[(access.nest[1:2], access.buffer), block, access.action] = access.where
    for (shared, block, action), (other_shared, other_block, other_action) in itertools.combinations(kinds, 2):
        commute = action == other_action != "store"
        if shared == other_shared and block is not other_block and not commute:
            yield Finding(Pattern.DEPENDENT_SIBLINGS, kinds[other_shared, other_block, other_action])
