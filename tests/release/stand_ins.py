"""What lets a tiny random model earn varied rewards in the real environments of any tree."""

import importlib
import random
import re
import zlib
from unittest import mock

import torch
import transformers

UNGUIDED_SHARE = 0.15  # of the replies, which the model samples itself: nonsense, of which some is cut off
MESSAGE = re.compile(r"<\|im_start\|>\w+\n(.*?)<\|im_end\|>", re.DOTALL)


def first_module(tree, *names):
    """A module has had several homes. This is the first of them that the tree has."""
    for name in names:
        if tree.joinpath(*name.split(".")).with_suffix(".py").exists():
            return importlib.import_module(name)
    raise ModuleNotFoundError(f"{tree} has none of {names}")


@torch.no_grad()
def logprobs_of(model, request, tokens):
    """The model's own, as if it had sampled the tokens. So the gap to the trainer stays near 0."""
    inputs = torch.tensor([request.prompt + tokens[:-1]], device=model.device)
    logits = model(input_ids=inputs, use_cache=False, logits_to_keep=len(tokens)).logits[0].float()
    logprobs = (logits / (request.temperature or 1)).log_softmax(-1)
    return logprobs[range(len(tokens)), tokens].tolist()


def guided_sampler(tree, model, oracle):
    """A patch under which the oracle writes most replies. A reply depends on its request alone, not on the batch."""
    from utils.episodes import Completion

    sampler_class = first_module(tree, "runtime.engine.sampler", "utils.sampler").TransformersSampler
    sample = sampler_class.generate
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def written(sampler, request):
        rng = random.Random(repr((request.seed, list(request.prompt))))
        if rng.random() < UNGUIDED_SHARE:
            return None
        reply = oracle(MESSAGE.findall(tokenizer.decode(request.prompt)), rng)
        whole = [*tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos_token_id]
        tokens = whole[: request.max_tokens]
        return Completion(tokens, logprobs_of(sampler.model, request, tokens), finished=tokens == whole)

    def generate(sampler, requests):
        completions = [written(sampler, request) for request in requests]
        unguided = [request for request, completion in zip(requests, completions, strict=True) if completion is None]
        sampled = iter(sample(sampler, unguided) if unguided else [])
        return [next(sampled) if completion is None else completion for completion in completions]

    return mock.patch.object(sampler_class, "generate", generate)


def noisy_swarm(tree, recipe):
    """A patch under which a hash of each reply decides if the agent acts as the planner would, or not at all."""
    planner = first_module(tree, "tasks.graph.planner", "tasks.swarm_planner", "selfplay_graph")

    class Swarm(recipe.Swarm):
        def run(self):
            for waiting in super().run():
                scripted = [planner.scripted_reply(self, agent) for agent in waiting]
                yield waiting
                for agent, reply in zip(waiting, scripted, strict=True):
                    if agent.tokens:  # it was sampled
                        noise = zlib.crc32(repr(agent.tokens).encode())
                        agent.messages[-1]["content"] = reply if noise % 6 else ""

    return mock.patch.object(recipe, "Swarm", Swarm)
