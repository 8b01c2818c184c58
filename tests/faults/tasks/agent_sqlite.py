import sqlite3


def generate_rows(n=20):
    return [{"n": i} for i in range(n)]


class Environment:
    def __init__(self, row):
        self.ask, self.got = [{"role": "user", "content": f"Number {row['n']}"}], []
        self.db = sqlite3.connect(":memory:")

    def run(self, client):
        self.got.append(client.chat.completions.create(model="m", messages=self.ask))
        self.db.execute("select 1")

    def reward(self):
        return float(len(self.got))
