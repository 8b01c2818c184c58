import asyncio
import time


async def t(x: int) -> str:
    """A tool.

    Args:
        x: A number.
    """
    await asyncio.to_thread(time.sleep, 1)
    return "ok"


def generate_rows(n=20):
    return [{"n": i} for i in range(n)]


class Environment:
    tools = [t]

    def __init__(self, row):
        self.n = row["n"]

    def prompt(self):
        return [{"role": "user", "content": f"Number {self.n}"}]

    def reward(self):
        return 1.0
