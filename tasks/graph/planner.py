"""A scripted player of both roles, for the validity check, the warm start and dry runs.

It uses only what each agent has been shown.
"""

from collections import Counter
from typing import TypeVar

from runtime.chat.template import Chat
from tasks.graph.swarm import Agent, Executor, context
from tasks.graph.world import Chain, Graph
from utils.episodes import Row

AnySwarm = TypeVar("AnySwarm", bound=Executor)


def play_scripted(swarm: AnySwarm) -> AnySwarm:
    for waiting in swarm.run():
        for agent in waiting:
            agent.messages.append({"role": "assistant", "content": scripted_reply(swarm, agent)})
    return swarm


def scripted_rows(chat: Chat, swarm: Executor) -> list[Row]:
    """Each reply of a scripted episode after its history, with a loss on that reply alone."""
    rows = []
    for agent in swarm.agents:
        for index in range(2, len(agent.messages), 2):  # after the system prompt, every second message is a reply
            prompt = context(chat, agent, index)
            agent.tokens = prompt + chat.scripted(agent.messages[index]["content"], prompt).tokens
            rows.append(Row(agent.tokens, list(range(len(prompt), len(agent.tokens))), {}))
    return rows


def scripted_reply(swarm: Executor, agent: Agent) -> str:
    args = swarm.args
    if agent.job:
        return _worker_reply(swarm, agent)
    jobs, final = _plan_question(swarm) if swarm.task.answer is None else _plan_answer(swarm)
    turn = len(agent.messages) // 2  # counted from 1
    if not jobs or turn > args.planner_rounds:
        return final
    if args.single_agent:
        return "\n".join(f"look {node}" for node, *_ in jobs[: args.tools_per_agent])
    return "\n".join(f"send {' '.join(job)}" for job in jobs[: args.max_breadth])


def _worker_reply(swarm: Executor, agent: Agent) -> str:
    wanted, *rest = agent.job[len(agent.lookups) :] or ("?",)
    edges = agent.lookups[-1]
    if wanted == "?":  # the rarest relation is the likeliest to have one answer
        counts = Counter(relation for _, relation, _ in edges)
        wanted = min(counts, key=lambda relation: counts[relation], default="")
    targets = [target for _, relation, target in edges if relation == wanted]
    lines = [f"post {wanted} {target}" for target in targets]
    if targets and rest:
        if len(agent.lookups) < swarm.args.tools_per_agent:
            lines.append(f"look {targets[0]}")
        elif agent.depth < swarm.args.max_depth:
            lines.append(f"pass {targets[0]} {' '.join(rest)}")
    return "; ".join(lines) or "done"


def _plan_question(swarm: Executor) -> tuple[list[Chain], str]:
    """The jobs that are still to do, and the best last reply so far."""
    board = Graph(swarm.board)
    start, decoy = swarm.task.starts
    hops = swarm.seed % swarm.args.max_hops + 1
    node = start
    relations: list[str] = []
    while len(relations) < hops and board.out.get(node):
        _, relation, node = board.out[node][0]
        relations.append(relation)
    missing = ["?"] * (hops - len(relations))
    jobs: list[Chain] = [(node, *missing)] if missing else []
    return jobs, f"ask {' '.join([start, *relations])} + {decoy}"


def _plan_answer(swarm: Executor) -> tuple[list[Chain], str]:
    board = Graph(swarm.board)
    walks = [board.follow(chain) for chain in swarm.task.chains]
    jobs = [job for walk in walks for job in walk.broken]
    answers = set.intersection(*(walk.ends for walk in walks))
    return jobs, "answer " + min(answers, default="?")
