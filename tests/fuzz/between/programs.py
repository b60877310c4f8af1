"""Random programs with Python between their launches, as source that runs on a machine `m`.

`x` and `k` are the inputs, `y` and `z` are working fields, `d` is data with no gradient, and `table` is a numpy array.
"""

import random

ROUNDS, SIZE = 3, 4


def numbered_program(seed, number):
    """The body of one Tape. It may differ from round to round, which `r` counts."""
    rng = random.Random(f"{seed}/{number}")
    # Stock is right only on a program that overwrites nothing and passes no gradient through Python.
    kinds = _HARMLESS + _HARD * (number % 2)
    lines = ["v = 0.5", "m.mix(m.y, m.x)"]
    for _ in range(rng.randint(3, 9)):
        line = rng.choice(kinds).format(
            a=rng.choice(["m.x", "m.y", "m.z"]),
            w=rng.choice(["m.y", "m.z"]),
            i=rng.randrange(SIZE),
            row=rng.randrange(3),
            start=rng.randrange(3),
            c=round(rng.uniform(0.3, 1.2), 2),
            pair=rng.choice(["m.y, m.x", "m.z, m.x", "m.z, m.y", "m.y, m.z"]),
            op=rng.choice("+-*"),
        )
        lines.append(f"if r != {rng.randrange(ROUNDS)}: {line}" if rng.random() < 0.2 else line)
    return "\n".join([*lines, "m.score(m.y, 1.0)"])


_HARMLESS = [
    "m.mix(m.z, m.x)",
    "m.score({a}, {c})",
    "m.weigh({a}, m.table[{row}, {start}:])",
    "m.weigh({a}, m.table[{row}] * {c})",
    "m.weigh_and_log({a}, m.table, m.table[3])",
    "m.score_with_race({a})",
    "m.spread({a}, m.array); m.score_array(m.array)",
    "m.loss[None] += {c}",
    "m.set_again(m.k)",
    "m.log({a}[{i}], m.loss[None])",
    "m.log(m.norm({a}))",
    "m.log({a}.to_numpy())",
    "m.score({a}, m.constant({a}[{i}]))",
]
_HARD = [
    "m.mix({pair})",
    "m.bend({w})",
    "m.bend({w})",
    "m.fill_again(m.k)",
    "m.d[{i}] = {c}",
    "m.d.from_numpy(m.table[{row}, :4] + r)",
    "m.table[{row}] += {c}",
    "m.table[:, {i}] = {c} + r",
    "v = v {op} {a}[{i}]",
    "v = m.norm({a}) {op} v",
    "v = {c} / (1 + v**2) - m.k[None]",
    "m.score({a}, v)",
    "m.scale({w}, v)",
    "m.loss[None] += v * {c}",
    "m.loss[None] *= {c}",
    "{w}[{i}] = v",
    "{w}[{i}] += {c}",
    "{w}.fill(v + m.k[None])",
]
