"""An engine for benchmarks of the scheduler, which should time no model."""

import time

from runtime.chat.template import Chat
from runtime.engine import scheduler
from utils.episodes import Completion, Request


class ScriptedEngine(scheduler.BatchEngine):
    """Each request gets the same reply, once all episodes have asked."""

    def __init__(self, chat: Chat, reply: str, wait_seconds: float = 0.0) -> None:
        super().__init__()
        self.completion, self.wait_seconds = chat.scripted(reply), wait_seconds
        self.core_shares: list[float] = []  # that the whole process used in each wait

    def generate(self, requests: list[Request]) -> list[Completion]:
        if self.wait_seconds:
            before = time.process_time()
            time.sleep(self.wait_seconds)
            self.core_shares.append((time.process_time() - before) / self.wait_seconds)
        return [self.completion] * len(requests)
