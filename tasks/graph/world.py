"""Knowledge graphs: generated, or read from triples, with a part held out for evaluation."""

import functools
import itertools
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from utils.data import UnusableRow, text_cell, usable_rows
from utils.errors import require
from utils.flags import DataName
from utils.job import say
from utils.seeds import derive_seed
from utils.sources import Source

RELATIONS = [  # source type, relation, target type, targets of each source
    ("person", "guild", "guild", 1),
    ("person", "home", "town", 1),
    ("person", "friend", "person", 2),
    ("guild", "seat", "town", 1),
    ("guild", "craft", "craft", 1),
    ("craft", "work", "artifact", 1),
    ("artifact", "owner", "person", 1),
    ("town", "fair", "festival", 2),
    ("town", "mayor", "person", 1),
    ("festival", "patron", "person", 1),
]
NODES_OF_A_TYPE = 20
RICH_NODES, RICH_RELATIONS_A_NODE = 120, 5
HEADERS = [
    ("source", "relation", "target"),
    ("subject", "predicate", "object"),
    ("head", "relation", "tail"),
    ("src", "rel", "dst"),
    ("subject", "relation", "object"),
]

Edge = tuple[str, str, str]  # source, relation, target
Chain = tuple[str, ...]  # a node, and the relations to follow from it


@dataclass
class GraphFlags:
    """The graphs."""

    graph: DataName = None  # file, folder or Hub id of triples (default: a new generated graph in each round)
    eval_graph: DataName = None  # the same for evaluation (default: a region held out of --graph, or generated ones)
    world: Literal["typed", "rich"] = "rich"  # of generated graphs; in a typed one, half of the nodes have one edge


class Walk(NamedTuple):
    ends: set[str]  # the nodes at the chain's end
    edges: list[Edge]  # those on the way
    broken: list[Chain]  # what was left of the chain wherever it broke off


class WideWalk(Exception):
    """A chain has led through a hub."""


class Graph:
    def __init__(self, edges: Iterable[Edge]) -> None:
        self.edges = sorted(set(edges))
        self.out: dict[str, list[Edge]] = {}  # every node, with the edges that leave it
        self.targets: dict[str, set[str]] = defaultdict(set)  # by relation
        self.into: dict[str, list[Edge]] = defaultdict(list)
        self.neighbours: dict[tuple[str, str], list[str]] = defaultdict(list)  # by node and relation
        for source, relation, target in self.edges:
            self.into[target].append((source, relation, target))
            self.neighbours[source, relation].append(target)
            self.out.setdefault(source, []).append((source, relation, target))
            self.out.setdefault(target, [])
            self.targets[relation].add(target)

    def follow(self, chain: Chain, max_edges: float = math.inf) -> Walk:
        """Raises `WideWalk` past `max_edges`."""
        start, *relations = chain
        nodes = {start}
        used: list[Edge] = []
        broken: list[Chain] = []
        for hop, wanted in enumerate(relations):
            reached = set()
            for node in sorted(nodes):
                targets = self.neighbours.get((node, wanted), [])
                if len(used) + len(targets) > max_edges:
                    raise WideWalk
                if not targets:
                    broken.append((node, *relations[hop:]))
                used += [(node, wanted, target) for target in targets]
                reached.update(targets)
            nodes = reached
        return Walk(nodes, used, broken)

    def blind_chance(self, start: str, hops: int, goal: str | None) -> float:
        """The chance of ending at the goal, for a walker that takes any edge at each hop."""
        chances = {start: 1.0}
        for _ in range(hops):
            reached: dict[str, float] = defaultdict(float)
            for node, chance in chances.items():
                for _, _, target in self.out[node]:
                    reached[target] += chance / len(self.out[node])
            chances = reached
        return sum(chance for node, chance in chances.items() if node == goal)


def _invented_names(rng: random.Random, count: int) -> list[str]:
    syllables = [consonant + vowel for consonant in "bdklmnprstvz" for vowel in "aeiou"]
    return rng.sample([first + second for first in syllables for second in syllables], count)


def generate_rich_graph(*seed: object) -> Graph:
    """Every node has several relations, and no type tells where one leads: a player must read each name."""
    rng = random.Random(derive_seed("rich", *seed))
    nodes = _invented_names(rng, RICH_NODES)
    edges = []
    for source in nodes:
        others = [node for node in nodes if node != source]
        for _, relation, _, count in rng.sample(RELATIONS, RICH_RELATIONS_A_NODE):
            edges += [(source, relation, target) for target in rng.sample(others, count)]
    return Graph(edges)


def generate_graph(*seed: object) -> Graph:
    """Its nodes have types, and half of those have only one edge out."""
    rng = random.Random(derive_seed(*seed))
    types = list(dict.fromkeys(source_type for source_type, *_ in RELATIONS))
    names = _invented_names(rng, NODES_OF_A_TYPE * len(types))
    nodes = {kind: names[NODES_OF_A_TYPE * index : NODES_OF_A_TYPE * (index + 1)] for index, kind in enumerate(types)}
    edges = []
    for source_type, relation, target_type, count in RELATIONS:
        for source in nodes[source_type]:
            candidates = [node for node in nodes[target_type] if node != source]
            edges += [(source, relation, target) for target in rng.sample(candidates, count)]
    return Graph(edges)


def read_graph(name: str) -> Graph:
    source = Source(name)
    spellings: dict[str, str] = {}

    def word(text: str) -> str:
        """Agents write names as single words."""
        name = re.sub(r"[\s;]+", "_", text)
        if name in ("&", "+", "?") or len(name) > 500 or spellings.setdefault(name, text) != text:
            raise UnusableRow("a name is &, + or ?, is over 500 characters, or reads as another once spaces are _")
        return name

    def as_edge(row: dict[str, Any]) -> Edge:
        source, relation, target = max(HEADERS, key=lambda names: len(row.keys() & names))
        return word(text_cell(row, source)), word(text_cell(row, relation)), word(text_cell(row, target))

    rows = source.rows(set(itertools.chain(*HEADERS)), unnamed=HEADERS[0])
    return Graph(usable_rows(rows, as_edge, source.name, source.remarks))


def load_graphs(args: GraphFlags, seed: int) -> tuple[Callable[[int], Graph], list[Graph]]:
    """Each round's graph, and the evaluation graphs, which are the same whatever the seed."""
    generate = generate_rich_graph if args.world == "rich" else generate_graph
    held_out = [read_graph(args.eval_graph)] if args.eval_graph else [generate("eval", n) for n in range(5)]
    if not args.graph:
        return functools.cache(lambda number: generate("round", seed, number)), held_out

    graph = read_graph(args.graph)
    if not args.eval_graph:
        region = _quarter(graph)  # it takes the edges that leave its nodes with it
        held_out = [Graph(edge for edge in graph.edges if edge[0] in region)]
        graph = Graph(edge for edge in graph.edges if edge[0] not in region)
        require(graph.edges, "no edge is left to train on once some are held out: add rows, or give --eval-graph")
    elif leaked := set(graph.edges) & set(held_out[0].edges):
        if len(leaked) < len(graph.edges):
            graph = Graph(edge for edge in graph.edges if edge not in leaked)
            say(f"warning: {len(leaked)} evaluation edges are also in the training graph, and were removed from it")
        else:
            say("warning: all training edges are also in the evaluation graph, so nothing is held out")
    say(f"Training on {len(graph.edges)} edges; evaluating on {len(held_out[0].edges)}")
    return lambda number: graph, held_out


def _quarter(graph: Graph) -> set[str]:
    """Nodes that a quarter of the edges leave. They are found depth first, so that they hold long chains."""
    region: set[str] = set()
    edges = 0
    stack = random.Random(0).sample(list(graph.out), len(graph.out))
    while edges < len(graph.edges) / 4:
        node = stack.pop()
        if node not in region:
            region.add(node)
            edges += len(graph.out[node])
            stack += [target for _, _, target in graph.out[node]]
    return region
