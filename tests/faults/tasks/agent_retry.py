import time


def generate_rows(n=20):
    return [{"n": i} for i in range(n)]


class Environment:
    def __init__(self, row):
        self.ask, self.got = [{"role": "user", "content": f"Number {row['n']}"}], []

    def run(self, client):
        while True:  # retries on any error, as many agents do
            try:
                self.got.append(client.chat.completions.create(model="m", messages=self.ask))
                if len(self.got) == 5:
                    return
            except Exception:
                time.sleep(1)

    def reward(self):
        return float(len(self.got))
