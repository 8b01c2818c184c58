"""Train an agent that is written against the OpenAI client (docs/email_agent.md). It takes email_agent.py's flags.

accelerate launch examples/openai_agent.py --rollout server
"""

import itertools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import email_agent as recipe
from runtime.adapters import base_model
from runtime.chat.conversations import tools_as_text
from runtime.chat.template import Chat
from tasks.contract import Task
from utils import job
from utils.config import parse_args
from utils.episodes import Completion, Episode
from utils.errors import require
from utils.lifetime import deadline, run_program
from utils.seeds import derive_seed


def agent(create: Callable[..., Any], env: recipe.Environment) -> None:
    """Your agent. `create` is the client's `chat.completions.create`, and nothing here knows about training."""
    messages = tools_as_text(env.prompt(), env.tools)
    for _ in range(env.max_turns):
        reply = create(messages=messages).choices[0].message.content or ""
        results = env.step(reply)
        if results is None:
            return
        messages.append({"role": "assistant", "content": reply})
        messages += [{"role": "user", "content": result["content"][:2000]} for result in results]


def grade(episode: Episode, env: recipe.Environment) -> None:
    """As the end of the recipe's `play`."""
    episode.info |= {"cited": env.problem.gold in env.sources, "malformed": env.penalty < 0, "outcome": "failure"}
    try:
        episode.set_reward(env.reward())
    except Exception as error:  # such as a judge that gives no verdict
        episode.fail(error)
        return
    episode.correct = env.correct
    episode.info["outcome"] = env.outcome


def rollout(args: recipe.Args, chat: Chat, engine: Any, tasks: dict[int, Task], greedy: bool = False) -> list[Episode]:
    """Run the agent once for each episode, and record the token ids that vLLM returns for each of its calls."""
    require(args.rollout == "server", "the OpenAI client needs --rollout server")

    def play(group: int, sample: int) -> Episode:
        episode, env = Episode(group), tasks[group].environment()
        url = engine.urls[group % len(engine.urls)] + "/v1"
        client = openai.OpenAI(base_url=url, api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False))

        def create(messages: Any) -> Any:
            response: Any = client.chat.completions.create(
                model=base_model(args.model),
                messages=messages,
                temperature=0.0 if greedy else args.temperature,
                seed=derive_seed(args.seed, group, sample, len(episode.turns)),
                max_tokens=args.max_response_tokens,
                logprobs=True,
                extra_body={"return_token_ids": True, "stop_token_ids": chat.stop_ids},
            )
            choice, episode.messages = response.choices[0], list(messages)
            logprobs = [token.logprob for token in choice.logprobs.content]
            completion = Completion(choice.token_ids, logprobs, choice.finish_reason == "stop", engine.version)
            episode.add_call(response.prompt_token_ids, completion, choice.message.content)
            if not completion.finished:
                episode.truncate("--max-response-tokens")
            return response

        with client:
            try:
                agent(create, env)
            except openai.BadRequestError as error:  # the conversation has outgrown --max-model-len
                require(episode.turns, f"the server refused the agent's first call: {error}")
                episode.truncate("--max-model-len")
        grade(episode, env)
        return episode

    pairs = itertools.product(tasks if job.RANK == 0 else [], range(1 if greedy else args.group_size))
    with deadline(args.episode_timeout, "the agents", "--episode-timeout"), ThreadPoolExecutor(256) as pool:
        return list(pool.map(lambda pair: play(*pair), pairs))


if __name__ == "__main__":
    recipe.rollout = rollout
    run_program(lambda: recipe.main(parse_args(recipe.Args)))
