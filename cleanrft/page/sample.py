"""A sample of episodes that fits a page."""

import hashlib
import heapq
import json
from collections.abc import Collection
from typing import Any

from cleanrft.page.episodes import StoredEpisode
from cleanrft.page.parts import shown
from utils.redaction import hide_within


def embedded(value: Any) -> bytes:
    """JSON that a browser can parse, without secrets, and in which no text can end the element around it."""
    value = hide_within(value)
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:  # Python's JSON has NaN and Infinity, which become text here
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str), ensure_ascii=False)
    return text.replace("<", "\\u003c").encode(errors="backslashreplace")


class Sample:
    """The episodes of one identity are a bundle, which stays or goes whole. Past a limit, the lowest hashes go.

    So the sample does not depend on the order of reading. The `pinned` identities stay, and always one other bundle.
    """

    def __init__(self, max_episodes: float, max_bytes: float, pinned: Collection[str]) -> None:
        self.max_episodes, self.max_bytes, self.pinned = max_episodes, max_bytes, pinned
        self.bundles: dict[bytes, list[bytes]] = {}  # by hash
        self.hashes: list[bytes] = []  # a heap of those that may go
        self.highest_dropped = b""
        self.offered = self.episodes = self.bytes = 0

    def offer(self, episode: StoredEpisode) -> None:
        self.offered += 1
        digest = hashlib.sha256(episode.identity.encode()).digest()
        if episode.identity not in self.pinned:
            if digest <= self.highest_dropped:
                return
            if digest not in self.bundles:
                heapq.heappush(self.hashes, digest)
        line = embedded(shown(episode))
        self.bundles.setdefault(digest, []).append(line)
        self.episodes += 1
        self.bytes += len(line)
        while len(self.hashes) > 1 and (self.episodes > self.max_episodes or self.bytes > self.max_bytes):
            self.highest_dropped = heapq.heappop(self.hashes)
            dropped = self.bundles.pop(self.highest_dropped)
            self.episodes -= len(dropped)
            self.bytes -= sum(map(len, dropped))

    def lines(self) -> list[bytes]:
        return [line for bundle in self.bundles.values() for line in bundle]
