"""A batch of requests does not depend on which episode ends first."""

import asyncio

import pytest
from scripted_engine import ScriptedEngine

import grpo_multistep as grpo
from runtime.engine import scheduler
from utils.episodes import Request


@pytest.mark.parametrize("slow_group", [0, 1])
def test_a_groups_second_attempt_joins_the_next_batch(chat, slow_group):
    sizes = []

    class Engine(ScriptedEngine):
        def generate(self, requests):
            sizes.append(len(requests))
            return super().generate(requests)

    engine = Engine(chat, "abcd")

    async def play(group, turns):
        for turn in range(turns):
            await engine.sample(Request([1], 4, 1.0, turn, group))
            await asyncio.sleep(0.02 * (group == slow_group))

    async def play_group(group, attempts, turns):
        for _ in range(attempts):
            await engine.play_all([play(group, turns)], concurrency=8)
        return []

    groups = [play_group(0, attempts=2, turns=1), play_group(1, attempts=1, turns=2)]
    scheduler.wait(scheduler.start_batch(grpo.Args(), groups))
    assert sizes == [2, 2]
