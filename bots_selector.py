"""BOTS: multi-step GRPO on the tasks that the model can learn the most from right now.

A group teaches nothing if its episodes all pass or all fail. BOTS keeps a Beta posterior over each task's pass rate and
picks, by Thompson sampling, the tasks nearest a target rate. Sampled tasks update their own posteriors. All others are
updated from a guess: the policy's place between a weak and a strong model, whose pass rates come with the data.

    alpha = (1 - lambda) alpha + lambda + n p; beta likewise with 1 - p          Selector.update
    p is a sampled pass rate with n = m episodes, or with n = rho m a guess:
    p = weak + c (strong - weak), where c is the policy's place between them     Selector.guess

Guesses need `--feature-keys`, which `--measure` can add to a data set. Against grpo_multistep.py, the method is the
section "Task selection", and `select` and `update` in the loop. The rest is the task, and pass@k.

    accelerate launch bots_selector.py
    accelerate launch bots_selector.py --config configs/bots_selector/standard.yaml --dataset problems.jsonl

BOTS is from arXiv 2510.26374. Departures from its implementation: the posterior is in the checkpoint; a pass rate is a
mean over episodes, not turns; a batch on which the two models tie leaves the capability alone; and answers are compared
by math-verify, not as strings. The GRPO is that of grpo_multistep.py, and its loss is in `ppo_loss`.
"""

import importlib.util
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from tasks import maths
from tasks.math_grader import MathGrader
from tasks.maths import Task, generate_rows, last_boxed, read_rate
from utils import job
from utils.adapters import base_model
from utils.chat import Chat, Message, load_chat, strip_reasoning
from utils.checkpoint import training_tensors
from utils.client import ServerClient
from utils.colocated import ColocatedEngine, import_vllm
from utils.config import parse_args
from utils.console import progress, say
from utils.engines import device_settings, start_servers
from utils.episodes import Episode, Request, first_sampled, gather_groups, graded, own_groups
from utils.errors import require
from utils.export import export
from utils.flags import DataFlags, OverlapFlags, Share, TaskFlags
from utils.forward_check import prove_forward
from utils.free_running import open_feed
from utils.health import check_health
from utils.lifetime import deadline, run_program
from utils.logprobs import TokenLogprobs
from utils.metrics import batch_metrics, pass_at_k_metrics, update_metrics
from utils.models import (
    AdapterSnapshot,
    Reference,
    add_lora,
    cast_weights,
    full_weights,
    load_pretrained,
    recompute_activations,
    trainable_parameters,
    transformer_blocks,
)
from utils.packing import Row, pack_lazily
from utils.resolve import resolve_flags
from utils.reward_check import check_references
from utils.rollouts import Play, closing, play_all
from utils.run import Run, open_folder
from utils.sampler import TransformersSampler
from utils.schedule import follow_schedule
from utils.seeds import derive_seed, shuffled_index
from utils.splits import TaskReader, named_sources, split_into_sets
from utils.task_files import open_task, read_file_tasks, show_task, split_file_tasks

Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


@dataclass
class Args(TaskFlags, OverlapFlags, DataFlags):
    """GRPO with Bayesian task selection. With no flags, a small model picks from built-in arithmetic."""

    selector: Literal["bots", "random", "easy-to-hard"] = "bots"  # how a step's tasks are chosen
    target_rate: Share = 0.5  # BOTS picks the tasks whose pass rate is nearest to this
    thompson: bool = True  # draw each rate from its posterior, which explores; otherwise take the posterior's mean
    tau: NonNegativeFloat = 0.0  # temperature of a softmax over the tasks' scores; 0 takes the best
    evidence: PositiveFloat | None = None  # m: episodes that a batch counts as for each task (default: --group-size)
    forgetting: Share = 0.1  # lambda: share of each posterior that a batch replaces with the prior
    rho: Share = 0.1  # weight of a guessed pass rate against a sampled one; 0 uses sampled ones alone
    adaptive_rho: bool = False  # halve rho for good whenever the guesses miss a batch by 0.25 or more
    feature_keys: tuple[str, str] | None = None  # columns with the pass rates of a weak and a strong model, in order
    measure: str | None = None  # do not train: copy the tasks to pass_rates.jsonl, with pass rates in this column

    question_column: str = "question"  # column with the problem; `problem` and `prompt` stand in for the default
    answer_column: str = "answer"  # column with the answer in LaTeX, or with a solution that ends in `#### answer`
    eval_sets: tuple[str, ...] = ()  # named evaluation sets, each as name=source, such as aime24=aime24.jsonl
    eval_samples: PositiveInt = 4  # the k of avg@k and pass@k: episodes of each evaluation task; 1 is greedy

    tasks_per_step: PositiveInt = 8  # tasks in a step, over all ranks
    group_size: PositiveInt = 8  # episodes of each task; at least 2
    temperature: PositiveFloat = 1.0  # sampling temperature, in evaluation too unless --eval-samples is 1
    max_response_tokens: PositiveInt = 20  # most tokens sampled in one turn
    max_episode_tokens: PositiveInt | None = None  # most tokens sampled in all turns (default: what the context holds)
    max_turns: PositiveInt = 2  # most replies in one episode

    std_level: Literal["group", "batch", "none"] = "group"  # whose standard deviation divides the advantage
    step_norm: bool = False  # divide an episode's advantage by its number of turns
    mask_truncated: bool = False  # no loss on episodes that ran out of tokens or turns; they stay in the baseline
    skip_zero_advantage: bool = True  # run no pass over episodes that cannot change the gradient
    clip_low: NonNegativeFloat = 0.2  # the ratio is clipped below at 1 - this
    clip_high: NonNegativeFloat = 0.2  # the ratio is clipped above at 1 + this
    dual_clip: PositiveFloat = 3.0  # cap on the ratio where the advantage is negative; above 1
    aggregation: Aggregation = "token-mean"  # how token losses become one number; a sequence is one turn
    kl_coef: NonNegativeFloat = 0.0  # weight of the KL to the starting model; 0 loads no reference model
    kl_estimator: Literal["k1", "k2", "k3", "low_var_kl", "abs"] = "k2"  # its per-token estimate; k1 does not pull
    entropy_coef: NonNegativeFloat = 0.0  # weight of the entropy bonus

    learning_rate: NonNegativeFloat = 2e-5  # AdamW's peak rate; about 1e-6 suits models of billions
    adam_betas: tuple[float, float] = (0.9, 0.999)  # AdamW's decay rates
    weight_decay: NonNegativeFloat = 0.01  # AdamW's weight decay
    max_grad_norm: NonNegativeFloat = 1.0  # the gradient's norm is clipped to this; 0 only measures it
    updates_per_batch: PositiveInt = 1  # optimizer steps on each sampled batch

    # The other flags are in utils/flags.py. These have defaults of their own here.

    output_dir: str = "runs/bots_selector"


def resolve_args(args: Args) -> None:
    """Fill in each `auto` and refuse flags that cannot work together."""
    resolve_flags(args, default_steps=20)
    require(args.group_size >= 2, "--group-size must be at least 2: an episode's baseline is its group's mean")
    require(args.temperature >= 0.01, "--temperature must be at least 0.01, below which vLLM changes it")
    require(args.dual_clip > 1, "--dual-clip must be above 1")
    require(all(0 <= beta < 1 for beta in args.adam_betas), "--adam-betas must be at least 0 and below 1")
    require(importlib.util.find_spec("math_verify"), "the grader needs math-verify: pip install math-verify")
    require(not (args.measure and args.resume), "--measure saves no checkpoints, so it cannot --resume")
    if args.selector == "easy-to-hard" and (args.dataset or args.task):
        require(args.feature_keys, "--selector easy-to-hard needs --feature-keys")
    named_sources(args.eval_sets)


# ---- Tasks, environment and reward ----

INSTRUCTION = r"Put the final answer in \boxed{}."
GRADER = MathGrader(seconds=5)


class Environment:
    """One episode of the built-in task. `--task FILE` trains on a class like this in a file of your own."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.answer: str | None = None
        self.correct = False

    def prompt(self) -> list[Message]:
        return self.task.prompt

    def step(self, reply: str) -> str | None:
        """The observation that follows a reply, or None to end the episode. A reply with no box is asked for one."""
        self.answer = last_boxed(strip_reasoning(reply))
        return INSTRUCTION if self.answer is None else None

    def reward(self) -> float:
        """1 or 0, or NaN where the grader failed."""
        verdict = GRADER.equal(self.answer, self.task.answer) if self.answer else False
        self.correct = bool(verdict)
        return math.nan if verdict is None else float(verdict)


def read_task(args: Args, row: dict[str, Any], feature_keys: Iterable[str]) -> Task:
    prompt = maths.read_prompt(row, args.question_column)
    if not any(r"\boxed" in message["content"] for message in prompt):
        prompt[-1]["content"] += "\n" + INSTRUCTION
    answer = maths.read_answer(row, args.answer_column)
    rates = tuple(read_rate(row, key) for key in feature_keys)
    return Task(prompt, answer, rates, row if args.measure else {})


def reference_is_right(task: Task) -> bool:
    env = Environment(task)
    env.step(rf"\boxed{{{task.answer}}}")
    return env.reward() == 1


def load_tasks(args: Args, chat: Chat) -> tuple[list[Task], dict[str, list[Task]]]:
    """Training tasks, and the evaluation sets by name."""

    def reader(feature_keys: Iterable[str]) -> TaskReader[Task]:
        return TaskReader[Task](
            args,
            columns=[args.question_column, args.answer_column, *maths.OTHER_QUESTION_COLUMNS, *feature_keys],
            read_task=lambda row: read_task(args, row, feature_keys),
            fits=lambda task: chat.fits(Environment(task).prompt(), args.max_model_len),
        )

    built_in = not args.dataset and not args.task
    keys = args.feature_keys or (("weak", "strong") if built_in else ())
    if args.task:
        tasks = read_file_tasks(args, chat, lambda row: [read_rate(row, key) for key in keys])
    else:
        tasks = reader(keys).training_rows(built_in=lambda: generate_rows(80))
        if args.dataset:
            check_references(tasks, reference_is_right)
    if args.measure:
        return tasks, {}
    maths.check_rates(tasks, keys)
    if args.task:
        tasks, eval_sets = split_file_tasks(args, chat, tasks, args.eval_sets)
    else:
        given = reader(()).evaluation_sets(args.eval_sets)
        tasks, eval_sets = split_into_sets(tasks, given, args.eval_size, lambda task: repr(task.prompt))
    require(len(tasks) >= args.tasks_per_step, f"{len(tasks)} tasks are left to train on: lower --tasks-per-step")
    return tasks, eval_sets


# ---- Task selection ----


class Selector:
    """A Beta posterior over each task's pass rate. Every rank holds the same one, and feeds it the same batches."""

    def __init__(self, args: Args, rates: np.ndarray) -> None:
        """`rates` is [tasks, 2], of the weak and the strong model, or [tasks, 0] where the data has none."""
        self.args, self.rates = args, rates
        self.alpha = np.ones(len(rates))  # [tasks]
        self.beta = np.ones(len(rates))
        self.capability: float | None = None  # 0 is the weak model and 1 the strong one
        self.rho = args.rho if rates.size else 0.0

    def guess(self) -> np.ndarray:
        """The policy's pass rate on every task, if it stands between the two models on each as it does on average."""
        weak, strong = self.rates.T  # each [tasks]
        return (weak + (self.capability or 0) * (strong - weak)).clip(0, 1)

    def calibrate(self, tasks: list[int], observed: np.ndarray) -> None:
        """Move the capability, a moving average that is unbounded as in the reference, and perhaps lower rho."""
        weak, strong = self.rates[tasks].mean(axis=0)
        if abs(strong - weak) >= 1e-3:
            estimate = float((observed.mean() - weak) / (strong - weak + 1e-6))
            self.capability = estimate if self.capability is None else 0.9 * self.capability + 0.1 * estimate
        if self.args.adaptive_rho and np.abs(self.guess()[tasks] - observed).mean() >= 0.25:
            self.rho /= 2

    def update(self, tasks: list[int], pass_rates: list[float]) -> None:
        """The `tasks`, which are indices, were sampled with these pass rates."""
        p = np.zeros(len(self.rates))  # [tasks]
        if self.rates.size:  # implicit evidence, for all tasks
            self.calibrate(tasks, np.array(pass_rates))
            p = self.guess()
        m = self.args.evidence or self.args.group_size
        n = np.full(len(p), self.rho * m)
        p[tasks] = pass_rates  # explicit evidence
        n[tasks] = m
        forgetting = self.args.forgetting  # towards the prior, Beta(1, 1)
        self.alpha = (1 - forgetting) * self.alpha + forgetting + n * p
        self.beta = (1 - forgetting) * self.beta + forgetting + n * (1 - p)

    def select(self, cursor: int, count: int) -> list[int]:
        """The tasks that follow the first `cursor`. The cursor seeds the draws, so there is no generator to save."""
        args, size = self.args, len(self.rates)
        if args.selector == "random":
            return [shuffled_index(position, size, args.seed) for position in range(cursor, cursor + count)]
        if args.selector == "easy-to-hard":
            tie_breaks = np.random.default_rng(args.seed).random(size)
            order = np.lexsort((tie_breaks, -self.rates.mean(axis=1)))
            return order[np.arange(cursor, cursor + count) % size].tolist()
        rng = np.random.default_rng(derive_seed("select", args.seed, cursor))
        theta = rng.beta(self.alpha, self.beta) if args.thompson else self.alpha / (self.alpha + self.beta)
        # The top of scores with Gumbel noise is a softmax sample without replacement. A trace of it breaks ties.
        scores = -np.abs(theta - args.target_rate) + max(args.tau, 1e-12) * rng.gumbel(size=size)
        best = np.argpartition(-scores, max(count - 1, 0))[:count]
        return best[np.argsort(-scores[best])].tolist()

    def tensors(self) -> dict[str, torch.Tensor]:
        """Views of the posterior for a checkpoint. Loading into them restores it."""
        return {"selector:alpha": torch.from_numpy(self.alpha), "selector:beta": torch.from_numpy(self.beta)}


def pass_rates_of(groups: list[list[Episode]]) -> dict[int, float]:
    return {group[0].group: statistics.fmean(episode.correct for episode in group) for group in graded(groups)}


def selection_metrics(selector: Selector, tasks: list[int], pass_rates: dict[int, float]) -> dict[str, float]:
    rates = list(pass_rates.values())
    metrics = {
        "selector/effective_ratio": sum(0 < rate < 1 for rate in rates) / len(tasks),
        "selector/pass_rate_std": statistics.pstdev(rates) if rates else math.nan,
        "selector/rho": selector.rho,
    }
    if selector.rates.size:
        difficulty = 1 - selector.rates[tasks].mean(axis=1)  # [chosen tasks]
        metrics["selector/capability"] = math.nan if selector.capability is None else selector.capability
        metrics["selector/difficulty"] = float(difficulty.mean())
        metrics["selector/difficulty_std"] = float(difficulty.std())
    return metrics


# ---- The policy and the engine ----


def load_policy(args: Args, trainable: bool = True) -> TokenLogprobs:
    """The model, sharded over all ranks by FSDP. Calling it gives the log-probs of the tokens that have a loss."""
    model = load_pretrained(args)
    model.requires_grad_(trainable)
    blocks = transformer_blocks(model)
    if args.gradient_checkpointing:
        for block in blocks:
            recompute_activations(block)
    if args.lora_rank and trainable:
        model = add_lora(args, model)
    policy = TokenLogprobs(model, args.logit_chunk_tokens).eval()  # with dropout, trainer and sampler would disagree
    compute_dtype = getattr(torch, args.dtype)
    for module in [*blocks, policy]:  # the model reaches the GPU one block at a time
        fully_shard(
            cast_weights(module, frozen_dtype=compute_dtype),  # trained weights are fp32
            mesh=job.device_mesh(),
            mp_policy=MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32),
            offload_policy=CPUOffloadPolicy(pin_memory=job.ON_GPU) if args.cpu_offload else OffloadPolicy(),
            reshard_after_forward=True,  # the root too, or a no-grad forward leaves it unsharded and stale
        )
    prove_forward(policy, exact=args.dtype == "float32")
    return policy


def load_reference(args: Args, policy: TokenLogprobs) -> Reference:
    """The starting model, for the KL term. Call this before the policy trains or resumes."""
    return AdapterSnapshot(policy) if args.lora_rank else load_policy(args, trainable=False)


def make_optimizer(args: Args, policy: TokenLogprobs) -> torch.optim.AdamW:
    parameters = trainable_parameters(policy)
    return torch.optim.AdamW(
        parameters, args.learning_rate, args.adam_betas, weight_decay=args.weight_decay, fused=True
    )


def vllm_settings(args: Args) -> dict[str, Any]:
    return {
        "model": base_model(args.model),
        "dtype": args.engine_dtype,
        "max_model_len": args.max_model_len,
        "enable_prefix_caching": args.prefix_caching,
        "tensor_parallel_size": args.tensor_parallel_size,
        "logprobs_mode": "processed_logprobs",  # after temperature, as the trainer computes them
        "generation_config": "vllm",  # ignore the model's own top-k, top-p and penalties
        "language_model_only": True,  # of a model that also takes images
        "seed": args.seed,
        **device_settings(args),
    }


class ColocatedVLLM(ColocatedEngine):
    """vLLM in this rank's process. It sleeps while the trainer works, which frees its GPU memory."""

    def __init__(self, args: Args, stop_ids: list[int]) -> None:
        llm = import_vllm().LLM(
            **vllm_settings(args),
            distributed_executor_backend="external_launcher",  # one engine for each rank
            enable_sleep_mode=job.ON_GPU,
            skip_tokenizer_init=True,
        )
        super().__init__(llm, stop_ids)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.wake(["weights"])
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self.checked(weights)})
        self.finish_reload()
        self.wake(["kv_cache"])  # only now, so that the gathered tensors had its room
        require(self.llm.reset_prefix_cache(), "vLLM kept prefixes that the old weights computed")


Engine = ColocatedVLLM | ServerClient | TransformersSampler


def start_engine(args: Args, chat: Chat, policy: TokenLogprobs, folder: Path) -> Engine:
    with deadline(args.sync_timeout, "starting the engine", "--sync-timeout"):
        if args.rollout == "transformers":
            return TransformersSampler(args.model, args.engine_dtype, chat.stop_ids)
        if args.rollout == "colocate":
            return ColocatedVLLM(args, chat.stop_ids)
        shapes = {name: weight.shape for name, weight in full_weights(policy, as_saved=True)}
        client = ServerClient(shapes, args.engine_dtype, chat.stop_ids)
        if job.RANK == 0:
            urls = args.server_url or start_servers(vllm_settings(args), args.num_engines, args.server_port, folder)
            client.connect(urls, bucket_bytes=args.sync_bucket_mb * 2**20)  # one NCCL group: this rank and all servers
        return client


def sync_weights(args: Args, engine: Engine, policy: Reference, version: int) -> None:
    """Give the engine the trainer's weights. `version` counts the steps that they have been trained for."""
    weights = full_weights(policy, as_saved=args.rollout != "transformers")  # gathered lazily, one tensor at a time
    with deadline(args.sync_timeout, "the weight sync", "--sync-timeout"):
        if isinstance(engine, ServerClient):
            engine.pause()  # running requests stand still, and new ones wait
            engine.broadcast(weights)  # over NCCL, from rank 0 to every GPU of every server
            engine.reset_prefix_cache()  # the old weights computed it
            engine.resume()
        else:
            engine.load_weights(weights)  # in this process, a copy is enough
    engine.version = version


# ---- Rollout ----


def play(args: Args, chat: Chat, task: Task, episode: Episode, sample: int, temperature: float) -> Play:
    """One episode. `play_all` answers each `yield` with what the engine sampled, which is never tokenised again."""
    env: Any = open_task(args, chat, task, episode) if args.task else Environment(task)
    with closing(env):
        episode.messages = env.prompt()
        episode.tokens = chat.prompt(episode.messages, env.schemas if args.task else None)
        for turn in range(args.max_turns):
            seed = derive_seed(args.seed, episode.group, sample, turn)
            max_tokens = episode.room(args)  # under the limits of a turn, of the episode and of the context
            completion = yield Request(episode.tokens, max_tokens, temperature, seed, episode.group)
            reply = chat.decode(completion.text_tokens)
            episode.add_turn(completion, reply, completion.version)
            if not completion.finished:  # a reply that was cut off takes no action
                episode.truncated = True
                break
            observation = env.step(reply)  # with --task, this also runs the tools that the reply calls
            if observation is None:
                break
            episode.observe(chat, observation)
            if episode.room(args) <= 0 or turn + 1 == args.max_turns:
                episode.truncated = True
                break
        episode.set_reward(env.reward())
        episode.correct = env.correct


def rollout(args: Args, chat: Chat, engine: Engine, tasks: dict[int, Task], greedy: bool = False) -> list[Episode]:
    """Play this rank's share of `tasks`, which are keyed by the number of their group."""
    temperature = 0.0 if greedy else args.temperature
    episodes, plays = [], []
    for group in own_groups(list(tasks), args.rollout):
        for sample in range(1 if greedy else args.group_size):
            episode = Episode(group, tokens=[], messages=[])
            episodes.append(episode)
            plays.append(play(args, chat, tasks[group], episode, sample, temperature))
    return play_all(args, engine, episodes, plays)


# ---- Advantage and loss ----


def reward_std(rewards: list[float]) -> float:
    return statistics.stdev(rewards) if len(rewards) > 1 else 0.0


def compute_advantages(args: Args, groups: list[list[Episode]]) -> list[tuple[Episode, float]]:
    """Each episode that enters the loss, with the advantage of all its tokens. An episode counts once, however long."""
    groups = graded(groups)  # without episodes that failed, which have no reward
    batch_std = reward_std([episode.reward for group in groups for episode in group])
    scored = []
    for group in groups:
        rewards = [episode.reward for episode in group]
        group_mean = statistics.mean(rewards)  # exact arithmetic: equal rewards give exactly zero
        group_std = reward_std(rewards)
        for episode in group:
            if args.mask_truncated and episode.truncated:
                continue
            advantage = episode.reward - group_mean
            if args.std_level == "group":
                advantage /= group_std + 1e-6
            elif args.std_level == "batch":
                advantage /= batch_std + 1e-6
            if args.step_norm:
                advantage /= len(episode.turns)
            scored.append((episode, advantage))
    return scored


def token_weights(lengths: list[int], aggregation: str, max_length: int) -> list[float]:
    """A token's weight in each of the step's sequences. With these, any split of the step sums to the same loss."""
    sequences = len(lengths)
    if aggregation == "token-mean":
        denominators = [sum(lengths)] * sequences
    elif aggregation == "seq-mean-token-sum":
        denominators = [sequences] * sequences
    elif aggregation == "seq-mean-token-mean":
        denominators = [sequences * length for length in lengths]
    else:  # seq-mean-token-sum-norm, which is Dr. GRPO's constant
        denominators = [sequences * max_length] * sequences
    return [1 / max(denominator, 1) for denominator in denominators]


def build_rows(args: Args, groups: list[list[Episode]]) -> list[Row]:
    """A row for each episode: its tokens, and the numbers that the loss needs for each sampled one."""
    scored = compute_advantages(args, groups)
    lengths = [len(turn.logprobs) for episode, _ in scored for turn in episode.turns]
    weights = token_weights(lengths, args.aggregation, args.max_response_tokens)  # one for each turn
    may_skip = args.skip_zero_advantage and not args.kl_coef and not args.entropy_coef
    rows = []
    for episode, advantage in scored:
        own_weights, weights = weights[: len(episode.turns)], weights[len(episode.turns) :]
        if advantage == 0 and may_skip:  # it has counted in the weights
            continue
        rows += episode.rows(advantage=advantage, weight=own_weights)
    # A broken sync makes all rewards equal, so one weightless episode still checks the sampler.
    return rows or first_sampled(groups).rows(advantage=0.0, weight=0.0)


def ppo_loss(
    args: Args, logprobs: torch.Tensor, old_logprobs: torch.Tensor, advantages: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each token's loss, whether it was clipped, and whether it was dual-clipped. All are [tokens]."""
    ratio = (logprobs - old_logprobs).clamp(-20, 20).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - args.clip_low, 1 + args.clip_high)
    loss = torch.maximum(unclipped, clipped)
    cap = -advantages * args.dual_clip
    capped = (advantages < 0) & (loss > cap)
    return torch.where(capped, cap, loss), clipped > unclipped, capped


def kl_penalty(logprobs: torch.Tensor, reference_logprobs: torch.Tensor, estimator: str) -> torch.Tensor:
    log_ratio = logprobs - reference_logprobs  # [tokens]
    if estimator == "k1":
        return log_ratio
    if estimator == "k2":
        return log_ratio.square() / 2
    if estimator == "k3":
        return torch.expm1(-log_ratio) + log_ratio
    if estimator == "abs":
        return log_ratio.abs()
    log_ratio = log_ratio.clamp(-20, 20)  # low_var_kl is k3 within bounds
    return (torch.expm1(-log_ratio) + log_ratio).clamp(-10, 10)


def backward(args: Args, policy: TokenLogprobs, reference: Reference | None, rows: list[Row]) -> dict[str, float]:
    """Accumulate the gradient of the whole step's loss, over this rank's micro-batches."""
    sums: dict[str, float] = defaultdict(float)
    trained_tokens = sum(len(row.trained) for row in rows)  # those that have a loss
    # All ranks hold all rows; each packs its own share. A micro-batch is a tree in which each prefix stands once.
    for tree, values in pack_lazily(rows, args.microbatch_tokens, policy.tree_limit, args.share_prefixes):
        old_logprobs, weights = values["sampler_logprob"], values["weight"]  # [tokens], as are all tensors below
        if reference is not None:
            with torch.no_grad():
                reference_logprobs, _ = reference(tree, args.temperature)
        logprobs, entropy = policy(tree, args.temperature, entropy=args.entropy_coef > 0)
        policy_loss, clipped, capped = ppo_loss(args, logprobs, old_logprobs, values["advantage"])
        kl = torch.zeros_like(logprobs)
        if reference is not None:
            kl = kl_penalty(logprobs, reference_logprobs, args.kl_estimator)
        loss = (weights * (policy_loss + args.kl_coef * kl - args.entropy_coef * entropy)).sum()
        (loss * job.WORLD_SIZE).backward()  # FSDP averages over ranks, and the weights already span them

        sums["loss"] += loss.item()
        sums["loss/policy"] += (weights * policy_loss).sum().item()
        sums["loss/kl"] += (weights * kl).sum().item()
        sums["loss/entropy"] += (weights * entropy).sum().item()
        sums["loss/clip_fraction"] += clipped.sum().item() / trained_tokens
        sums["loss/dual_clip_fraction"] += capped.sum().item() / trained_tokens
        sums["sampler/logprob_gap"] += (logprobs - old_logprobs).abs().sum().item() / trained_tokens
        sums["tokens/forward"] += len(tree.tokens)
    return job.sum_over_ranks(sums)


def optimizer_step(args: Args, policy: TokenLogprobs, optimizer: torch.optim.Optimizer) -> float:
    """Returns the gradient's norm before the clip. It spans all ranks, so they skip a bad update together."""
    grad_norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), args.max_grad_norm or math.inf).item()
    if math.isfinite(grad_norm):
        optimizer.step()
    optimizer.zero_grad()
    return grad_norm


def train(
    args: Args,
    policy: TokenLogprobs,
    reference: Reference | None,
    optimizer: torch.optim.Optimizer,
    rows: list[Row],
) -> dict[str, float]:
    updates = []
    for _ in range(args.updates_per_batch):
        metrics = backward(args, policy, reference, rows)
        metrics["grad_norm"] = optimizer_step(args, policy, optimizer)
        updates.append(metrics)
    return update_metrics(updates)


def episode_metrics(args: Args, groups: list[list[Episode]], step: int) -> dict[str, float]:
    metrics = batch_metrics(groups, step, in_loss=len(compute_advantages(args, groups)))
    return metrics | {"reward/failures": metrics["episodes/failed"]}


def evaluate(
    args: Args, chat: Chat, engine: Engine, sets: dict[str, list[Task]]
) -> tuple[dict[str, float], list[Episode]]:
    k = args.eval_samples
    played = {}
    for name, tasks in sets.items():
        episodes = rollout(replace(args, group_size=k), chat, engine, dict(enumerate(tasks)), greedy=k == 1)
        played[name] = gather_groups(episodes)
    return pass_at_k_metrics(played, k), [group[0] for groups in played.values() for group in groups]


def measure(args: Args, chat: Chat, engine: Engine, tasks: list[Task], path: Path) -> None:
    """Write each task's row with the share of `group_size` episodes that pass."""
    rates: dict[int, float] = {}
    size = max(args.tasks_per_step, 32 * job.WORLD_SIZE)
    for start in progress(range(0, len(tasks), size), "batches"):
        batch = dict(enumerate(tasks[start : start + size], start))
        rates |= pass_rates_of(gather_groups(rollout(args, chat, engine, batch)))
    maths.write_rates(path, tasks, rates, column=str(args.measure))


# ---- The loop ----


def main(args: Args) -> None:
    resolve_args(args)
    chat = load_chat(args)
    tasks, eval_sets = load_tasks(args, chat)
    if args.inspect:
        for task in tasks[:2]:
            if args.task:
                show_task(args, chat, task)
            else:
                prompt = chat.prompt(Environment(task).prompt())
                say(f"\n{chat.decode(prompt)}«trained: each sampled reply»\n{task.answer}")
        return
    if args.measure:
        folder = open_folder(args)
        require(not (folder / "pass_rates.jsonl").exists(), f"{folder} holds pass rates: choose another --output-dir")
        policy = load_policy(args, trainable=False)
        engine = start_engine(args, chat, policy, folder)
        sync_weights(args, engine, policy, 0)  # a server that was already running may hold other weights
        measure(args, chat, engine, tasks, folder / "pass_rates.jsonl")
        return

    run = Run(args, {"the tasks' fingerprint": derive_seed(tasks)}, len(tasks), args.tasks_per_step, fixed=["rho"])
    policy = load_policy(args)
    reference = load_reference(args, policy) if args.kl_coef else None
    optimizer = make_optimizer(args, policy)
    selector = Selector(args, np.array([task.rates for task in tasks]))
    if run.resumed:
        run.restore(training_tensors(policy.model, optimizer) | selector.tensors())
        selector.capability, selector.rho = run.state["capability"], run.state["rho"]
    engine = start_engine(args, chat, policy, run.folder)
    sync_weights(args, engine, policy, run.step)
    feed = open_feed(run, engine, policy, tasks, lambda batch: rollout(args, chat, engine, batch), selector.select)
    if not run.resumed:
        if run.evaluates:
            run.record_evaluation(*evaluate(args, chat, engine, eval_sets))
        run.log()

    feedback = []  # batches that the selector has yet to see
    while run.next_step():
        with run.timed("time/rollout"):
            groups = feed.take()  # a new batch, or with --free-running the groups that are ready; every rank gets all
        with run.timed("time/select"):
            chosen = feed.taken  # each group's task, by its index
            pass_rates = pass_rates_of(groups)
            if pass_rates:
                feedback.append(([chosen[group] for group in pass_rates], list(pass_rates.values())))
            while run.syncs and feedback:  # the batches between two syncs share one posterior
                selector.update(*feedback.pop(0))
            run.record(selection_metrics(selector, list(chosen.values()), pass_rates))
            feed.look_ahead()  # with --overlap, the next batch is sampled while this one trains
        run.record(episode_metrics(args, groups, run.step), groups)

        run.record(follow_schedule(args, optimizer, run.step, run.planned_steps))
        with run.timed("time/train"):
            if isinstance(engine, ColocatedVLLM):
                engine.sleep(keep_weights=not run.syncs)  # a sync or a request wakes it
            run.record(train(args, policy, reference, optimizer, build_rows(args, groups)))
        with run.timed("time/rollout"):
            feed.wait()  # with --overlap, an episode keeps one version of the weights
        with run.timed("time/sync"):
            if run.syncs:  # at each --sync-interval, and before each evaluation or checkpoint
                sync_weights(args, engine, policy, run.step)
        run.stop_clock()  # time/step leaves out what follows

        if run.evaluates:
            run.record_evaluation(*evaluate(args, chat, engine, eval_sets))
        run.log()
        check_health(args, run.metrics, run.state["strikes"])  # counts bad steps in a row, and stops the run
        if run.saves:
            run.state |= {"capability": selector.capability, "rho": selector.rho}
            run.save(training_tensors(policy.model, optimizer) | selector.tensors())

    run.finish()
    if run.step > 0:
        export(policy.model, chat, run.folder / "final")


if __name__ == "__main__":
    run_program(lambda: main(parse_args(Args)))
