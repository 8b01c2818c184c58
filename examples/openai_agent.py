"""The email recipe with an agent that is written against the OpenAI client. It takes email_agent.py's flags.

accelerate launch examples/openai_agent.py
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import email_agent as recipe
from utils.config import parse_args
from utils.lifetime import run_program

MailSearch = recipe.Environment


class Agent(MailSearch):
    prompt = None  # type: ignore[assignment]

    def run(self, client: Any) -> None:
        """Nothing here knows about training."""
        messages = MailSearch.prompt(self)
        messages[0]["content"] += f"\n{self.tools}"
        while True:
            reply = client.chat.completions.create(model="policy", messages=messages).choices[0].message.content
            results = self.step(reply)
            if results is None:
                return
            messages += [{"role": "assistant", "content": reply}, *results]


if __name__ == "__main__":
    recipe.Environment = Agent  # type: ignore[misc]
    run_program(lambda: recipe.main(parse_args(recipe.Args)))
