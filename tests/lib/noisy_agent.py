"""An agent that rewrites its history, with a reward that is a hash of its replies."""

import zlib


def generate_rows():
    return [{"n": n} for n in range(40)]


class Environment:
    def __init__(self, row):
        self.n, self.replies = row["n"], []

    def run(self, client):
        def ask(*messages):
            self.replies.append(client.chat.completions.create(model="m", messages=messages).choices[0].message.content)
            return {"role": "assistant", "content": self.replies[-1].strip() or "-"}

        question = {"role": "user", "content": f"Number {self.n}"}
        ask(question, ask(question), {"role": "user", "content": "More."})
        ask({"role": "user", "content": "Start again."})

    def reward(self):
        return zlib.crc32(repr(self.replies).encode()) % 3 / 2
