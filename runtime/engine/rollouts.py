"""Playing many episodes against one engine.

A recipe writes one episode as a generator: `completion = yield request`. An episode of several agents yields a list of
requests, and gets a list of completions. Whatever the generator raises fails its episode, and no other.
"""

import collections
import contextlib
import copy
import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

from runtime.engine.colocated import ColocatedEngine
from runtime.engine.sampler import TransformersSampler
from utils import lifetime
from utils.episodes import Completion, Episode, Request
from utils.flags import EngineFlags

T = TypeVar("T")
Play = Generator[Request | list[Request], Any, None]
POLL_SECONDS, SERVER_POLL_SECONDS = 0.002, 0.1
CLOSE_SECONDS = 10  # how long the end of a batch waits for abandoned episodes to be closed
_this_thread = threading.local()


@contextlib.contextmanager
def closing(env: T) -> Iterator[T]:
    """Calls `env.close()`, if there is one, exactly once: at the block's end, or when its episode is abandoned."""
    unclosed = threading.Lock()

    def close() -> None:
        if unclosed.acquire(blocking=False) and hasattr(env, "close"):
            env.close()

    getattr(_this_thread, "clean_ups", []).append(close)
    try:
        yield env
    finally:
        close()


def play_all(args: EngineFlags, engine: Any, episodes: list[Episode], plays: list[Play]) -> list[Episode]:
    """Run each play, which fills in its episode. Use the episodes that are returned.

    With a `--rollout-timeout`, each has a thread. Otherwise they take turns in the caller's.
    """
    if isinstance(engine, TransformersSampler):
        engine.forget()  # a resumed run has no cache of the batch before, and would round differently
    players = [_Player(episode, play) for episode, play in zip(episodes, plays, strict=True)]
    with lifetime.deadline(args.episode_timeout, "sampling a batch of episodes", "--episode-timeout"):
        if args.rollout_timeout:
            _play_in_threads(args, engine, players)
        else:
            _play_in_turn(engine, players)
    return [player.episode for player in players]


class _Player:
    def __init__(self, episode: Episode, play: Play) -> None:
        self.episode, self.play = episode, play
        self.asks_for_one = False

    def advance(self, completions: list[Completion] | None) -> list[Request] | None:
        """Run the episode up to its next requests. None means that it has ended."""
        episode = self.episode  # one that is abandoned meanwhile must not reach its replacement
        try:
            asked = self.play.send(completions[0] if completions and self.asks_for_one else completions)
        except StopIteration:
            return None
        except BaseException as error:  # such as CancelledError, and the timeouts of func_timeout and math-verify
            episode.fail(error)
            return None
        self.asks_for_one = isinstance(asked, Request)
        return [asked] if isinstance(asked, Request) else asked


def _generate(engine: Any, asked: list[list[Request]]) -> list[list[Completion]]:
    """One call of the engine, for the requests of several episodes."""
    requests = [request for own in asked for request in own]
    version = engine.version
    completions = engine.generate(requests) if requests else []
    for completion in completions:
        completion.version = version
    answers = []
    start = 0
    for own in asked:
        answers.append(completions[start : start + len(own)])
        start += len(own)
    return answers


def _play_in_turn(engine: Any, players: list[_Player]) -> None:
    asked = {player: player.advance(None) for player in players}
    while waiting := {player: requests for player, requests in asked.items() if requests is not None}:
        answers = _generate(engine, list(waiting.values()))
        asked = {player: player.advance(answer) for player, answer in zip(waiting, answers, strict=True)}


class _PlayerThread(threading.Thread):
    """All of one episode's code runs here. The scheduler takes `requests`, and puts completions into `answers`."""

    def __init__(self, player: _Player, seconds: float, server: Any) -> None:
        super().__init__(daemon=True)
        self.player, self.server = player, server
        self.seconds_left = seconds
        self.due = math.inf  # the clock stands still while the engine samples
        self.requests: list[Request] | None = None
        self.answers: queue.SimpleQueue[list[Completion]] = queue.SimpleQueue()
        self.clean_ups: list[Callable[[], None]] = []
        self.abandoned = False
        self.engine_error: Exception | None = None

    def run(self) -> None:
        _this_thread.clean_ups = self.clean_ups
        completions = None
        while True:
            self.due = time.monotonic() + self.seconds_left
            requests = self.player.advance(completions)
            self.seconds_left = self.due - time.monotonic()
            self.due = math.inf
            if requests is None or self.abandoned:
                return
            try:
                completions = self._sample(requests)
            except Exception as error:
                self.engine_error = error
                return

    def _sample(self, requests: list[Request]) -> list[Completion]:
        if self.server or not requests:  # a server batches by itself
            return _generate(self.server, [requests])[0] if requests else []
        self.requests = requests
        return self.answers.get()

    def abandon(self, seconds: float) -> threading.Thread:
        """A thread cannot be stopped, so its episode is replaced by a copy that it cannot reach."""
        self.abandoned = True
        lifetime.expect_stuck_threads()
        episode = copy.copy(self.player.episode)
        episode.turns, episode.info = list(episode.turns), dict(episode.info)
        episode.fail(TimeoutError(f"the episode's own code took more than {seconds:g} s (--rollout-timeout)"))
        self.player.episode = episode
        closer = threading.Thread(target=lambda: [close() for close in self.clean_ups], daemon=True)
        closer.start()
        return closer


def _play_in_threads(args: EngineFlags, engine: Any, players: list[_Player]) -> None:
    seconds = args.rollout_timeout or math.inf
    server = engine if args.rollout == "server" else None
    stream = _Stream(engine) if isinstance(engine, ColocatedEngine) else None
    unstarted = collections.deque(players)
    live: list[_PlayerThread] = []
    closers = []
    while live or unstarted:
        now = time.monotonic()
        still_live = []
        for thread in live:
            if now > thread.due:
                closers.append(thread.abandon(seconds))
            elif thread.is_alive():
                still_live.append(thread)
            elif thread.engine_error:
                raise thread.engine_error
        live = still_live
        while unstarted and len(live) < args.concurrency:
            live.append(_PlayerThread(unstarted.popleft(), seconds, server))
            live[-1].start()
        worked = stream.serve(live) if stream else _serve_together(engine, live)
        if server and live:  # there is nothing to serve, and with --free-running each group runs this loop
            live[0].join(SERVER_POLL_SECONDS)
        elif not worked:
            time.sleep(POLL_SECONDS)
    give_up = time.monotonic() + CLOSE_SECONDS
    for closer in closers:
        closer.join(max(give_up - time.monotonic(), 0))


def _serve_together(engine: Any, live: list[_PlayerThread]) -> bool:
    """Wait until all have asked. Batches then do not depend on timing, so neither does their rounding."""
    asked = [thread.requests for thread in live if thread.requests]
    if not live or len(asked) < len(live):
        return False
    for thread, answer in zip(live, _generate(engine, asked), strict=True):
        thread.requests = None
        thread.answers.put(answer)
    return True


class _Stream:
    """A colocated vLLM takes new requests between any two decoding steps, so no episode waits for another's turn."""

    def __init__(self, engine: ColocatedEngine) -> None:
        self.engine = engine
        self.tickets: dict[_PlayerThread, list[str]] = {}
        self.finished: dict[str, Completion] = {}

    def serve(self, live: list[_PlayerThread]) -> bool:
        for thread in live:
            if thread.requests:
                self.tickets[thread] = [self.engine.submit(request) for request in thread.requests]
                thread.requests = None
        if not self.tickets:
            return False
        self.finished |= self.engine.step()
        if self.finished:
            for thread, tickets in list(self.tickets.items()):
                if all(ticket in self.finished for ticket in tickets):
                    del self.tickets[thread]
                    thread.answers.put([self.finished.pop(ticket) for ticket in tickets])
        return True
