"""Which rows of a source are held out. Every recipe draws the same ones, whatever its seed, model and task."""

import math
import random
from collections.abc import Hashable, Sequence

from utils import migration
from utils.flags import DataFlags


def _drawing_order(size: int) -> list[int]:
    """A tenth is drawn first, so that a larger share only adds to a smaller one."""
    rng = random.Random(0)
    tenth = rng.sample(range(size), math.ceil(size / 10))
    rest = sorted(set(range(size)) - set(tenth))
    rng.shuffle(rest)
    return tenth + rest


def draw_held_out(args: DataFlags, problems: Sequence[Hashable], positions: Sequence[int], size: int) -> list[int]:
    """The index of the first row of each held-out problem, in the order in which they are evaluated.

    Each usable row has a problem, and a position among the `size` rows of the source. Skipped rows keep their
    positions, so that a limit such as --max-model-len moves no other row to the other side.
    """
    if args.split_rule != "problems":
        return migration.earlier_held_out(args, len(problems))
    first_rows: dict[Hashable, int] = {}
    for index, problem in enumerate(problems):
        first_rows.setdefault(problem, index)
    at_position = {positions[index]: index for index in first_rows.values()}

    order = _drawing_order(size)
    count = math.ceil(round(args.eval_share * size, 6))  # 0.1 * 70 is a little more than 7
    drawn = [at_position[position] for position in order[:count] if position in at_position]
    if count and not drawn:  # in a small source
        drawn = [next(at_position[position] for position in order if position in at_position)]
    return drawn[: args.max_held_out or None]
