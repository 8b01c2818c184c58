"""CHORD's task file, with a reward that is a hash of the reply, so that a random model's rewards vary."""

import zlib

from tasks.contract.loading import load_module

tool_calls = load_module("tool_calls")
configure, generate_rows, expert_messages = tool_calls.configure, tool_calls.generate_rows, tool_calls.expert_messages


class Environment(tool_calls.Environment):
    noise = 0

    def step(self, reply):
        self.noise = zlib.crc32(reply.encode())

    def reward(self):
        return self.noise % 3 / 2
