"""Graphs as users bring them."""

import pytest
from fault_inputs import ROWS

from tasks.graph import world


@pytest.mark.parametrize("file", ["triples.txt", "triples_no_header.tsv", "long_relation.tsv"])
def test_triples_as_they_ship(file):
    assert len(world.read_graph(str(ROWS / file)).edges) == (2 if "long" in file else 3)


def test_a_walk_through_a_hub_is_given_up():
    hub = world.Graph([("hub", "to", f"n{n}") for n in range(900)])
    with pytest.raises(world.WideWalk):
        hub.follow(("hub", "to"), max_edges=800)
