"""Multi-step GRPO: a model learns to solve word problems with a calculator, over several turns.

Each task is sampled `group_size` times. Every token that an episode sampled, in every turn, gets that episode's
advantage A under PPO's clip, where r is the token's probability now over its probability when it was sampled:

    A = (reward - mean of the group's rewards) / their standard deviation        compute_advantages
    loss = mean over tokens of max(-A r, -A clip(r, 1 - low, 1 + high))          ppo_loss

    accelerate launch grpo_multistep.py
    accelerate launch grpo_multistep.py --config configs/grpo_multistep/standard.yaml --task my_task.py

GRPO is from DeepSeekMath (arXiv 2402.03300). Departures from the paper: the loss is a mean over all tokens of the step
(DAPO, arXiv 2503.14476), the KL term is off by default, the ratio has a dual clip (arXiv 1912.09729) and is taken
against the sampler's own log-probs, and a group with equal rewards gets an advantage of exactly zero. Where
`--aggregation` takes a mean over sequences, each turn is one.
"""

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from tasks.calculator import Step, Task, as_decimal, calculate, generate_tasks, parse_number, read_task
from utils import job
from utils.adapters import base_model
from utils.chat import Chat, Message, alternating, load_chat, strip_reasoning
from utils.checkpoint import training_tensors
from utils.client import ServerClient
from utils.colocated import ColocatedEngine, import_vllm
from utils.config import parse_args
from utils.console import say
from utils.engines import device_settings, start_servers
from utils.episodes import Episode, Request, first_sampled, gather_groups, graded, own_groups
from utils.errors import require
from utils.export import export
from utils.flags import DataFlags, OverlapFlags, TaskFlags
from utils.forward_check import prove_forward
from utils.free_running import open_feed
from utils.health import check_health
from utils.lifetime import deadline, run_program
from utils.logprobs import TokenLogprobs
from utils.metrics import batch_metrics, eval_metrics, update_metrics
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
from utils.run import Run
from utils.sampler import TransformersSampler
from utils.schedule import follow_schedule
from utils.seeds import derive_seed
from utils.splits import TaskReader, split_tasks
from utils.task_files import open_task, read_file_tasks, show_task, split_file_tasks

Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


@dataclass
class Args(TaskFlags, OverlapFlags, DataFlags):
    """Multi-step GRPO with a calculator. With no flags, a small model learns built-in word problems."""

    question_column: str = "question"  # column with the problem
    answer_column: str = "answer"  # column with a number, or with a solution that ends in `#### number`

    tasks_per_step: PositiveInt = 8  # tasks in a step, over all ranks
    group_size: PositiveInt = 4  # episodes of each task; at least 2
    temperature: PositiveFloat = 1.25  # sampling temperature in training; evaluation is greedy
    max_response_tokens: PositiveInt = 28  # most tokens sampled in one turn
    max_episode_tokens: PositiveInt | None = None  # most tokens sampled in all turns (default: what the context holds)
    max_turns: PositiveInt = 4  # most replies in one episode

    std_level: Literal["group", "batch", "none"] = "group"  # whose standard deviation divides the advantage
    step_norm: bool = False  # divide an episode's advantage by its number of turns
    min_group_std: NonNegativeFloat | None = None  # drop groups whose rewards' standard deviation is at most this
    max_resamples: NonNegativeInt = 0  # rounds of new tasks to replace dropped groups, and those of equal rewards
    mask_truncated: bool = False  # no loss on episodes that ran out of tokens or turns; they stay in the baseline
    skip_zero_advantage: bool = True  # run no pass over episodes that cannot change the gradient
    clip_low: NonNegativeFloat = 0.2  # the ratio is clipped below at 1 - this
    clip_high: NonNegativeFloat = 0.2  # the ratio is clipped above at 1 + this
    dual_clip: PositiveFloat = 3.0  # cap on the ratio where the advantage is negative; above 1
    aggregation: Aggregation = "token-mean"  # how token losses become one number; a sequence is one turn
    kl_coef: NonNegativeFloat = 0.0  # weight of the KL to the starting model; 0 loads no reference model
    kl_estimator: Literal["k1", "k2", "k3", "low_var_kl", "abs"] = "k2"  # its per-token estimate; k1 does not pull
    entropy_coef: NonNegativeFloat = 0.0  # weight of the entropy bonus

    learning_rate: NonNegativeFloat = 2.5e-5  # AdamW's peak rate; about 1e-6 suits models of billions
    adam_betas: tuple[float, float] = (0.5, 0.999)  # AdamW's decay rates
    weight_decay: NonNegativeFloat = 0.01  # AdamW's weight decay
    max_grad_norm: NonNegativeFloat = 1.0  # the gradient's norm is clipped to this; 0 only measures it
    updates_per_batch: PositiveInt = 1  # optimizer steps on each sampled batch

    # The other flags are in utils/flags.py. These have defaults of their own here.

    output_dir: str = "runs/grpo_multistep"
    eval_interval: NonNegativeInt = 15


def resolve_args(args: Args) -> None:
    """Fill in each `auto` and refuse flags that cannot work together."""
    resolve_flags(args, default_steps=40)
    require(args.group_size >= 2, "--group-size must be at least 2: an episode's baseline is its group's mean")
    require(args.temperature >= 0.01, "--temperature must be at least 0.01, below which vLLM changes it")
    require(args.dual_clip > 1, "--dual-clip must be above 1")
    require(all(0 <= beta < 1 for beta in args.adam_betas), "--adam-betas must be at least 0 and below 1")
    if (args.dataset or args.task) and args.temperature > 1:
        say("note: the defaults suit the built-in tasks; for others, start from configs/grpo_multistep/standard.yaml")


# ---- Tasks, environment and reward ----

SYSTEM_PROMPT = "Solve the problem with the calculator."
WORKED_EXAMPLES = [  # user and assistant in turn; given only one, a small model copies its signs
    "Kim has 630 cups. Kim buys 245 more. Kim sells 118. How many cups does Kim have?",
    *["<calc>630 + 245 - 118</calc>", "875 - 118", "<calc>875 - 118</calc>", "757", "<answer>757</answer>"],
    "Ana has 214 pens. Ana loses 67. Ana finds 135 more. Ana gives away 51. How many pens does Ana have?",
    *["<calc>214 - 67 + 135 - 51</calc>", "147 + 135 - 51", "<calc>147 + 135 - 51</calc>", "282 - 51"],
    *["<calc>282 - 51</calc>", "231", "<answer>231</answer>"],
    "Raj has 452 hats. Raj gets 93 more. How many hats does Raj have?",
    *["<calc>452 + 93</calc>", "545", "<answer>545</answer>"],
    "Ian has 905 nuts. Ian sells 402. How many nuts does Ian have?",
    *["<calc>905 - 402</calc>", "503", "<answer>503</answer>"],
]


class Environment:
    """One episode of the built-in task. `--task FILE` trains on a class like this in a file of your own."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.steps: list[Step | None] = []  # None for a call that failed
        self.correct = False

    def prompt(self) -> list[Message]:
        return [{"role": "system", "content": SYSTEM_PROMPT}, *alternating([*WORKED_EXAMPLES, self.task.question])]

    def step(self, reply: str) -> str | None:
        """The observation that follows a reply, or None to end the episode. The reply's first tag decides."""
        action = re.search(r"<(?P<tag>calc|answer)>(?P<text>[^<]{0,200})</(?P=tag)>", strip_reasoning(reply))
        if action and action["tag"] == "calc":
            step, observation = calculate(action["text"])
            self.steps.append(step)
            return observation
        self.correct = action is not None and parse_number(action["text"]) == self.task.answer
        return None

    def reward(self) -> float:
        """1 for the right answer. Otherwise up to 0.8 for the solution's steps: a slope for a weak model to climb."""
        if self.correct:
            return 1.0
        shared_steps = Counter(self.steps) & Counter(self.task.steps)
        return 0.8 * shared_steps.total() / max(len(self.steps), len(self.task.steps), 1)


def reference_is_right(task: Task) -> bool:
    env = Environment(task)
    env.step(f"<answer>{as_decimal(task.answer)}</answer>")
    return env.reward() == 1


def load_tasks(args: Args, chat: Chat) -> tuple[list[Task], list[Task]]:
    """Training and evaluation tasks."""
    if args.task:
        tasks, eval_sets = split_file_tasks(args, chat, read_file_tasks(args, chat))
        return tasks, eval_sets["default"]
    reader = TaskReader[Task](
        args,
        columns=[args.question_column, args.answer_column],
        read_task=lambda row: read_task(row, args.question_column, args.answer_column),
        fits=lambda task: chat.fits(Environment(task).prompt(), args.max_model_len),
    )
    tasks = reader.training(built_in=lambda: generate_tasks(3000))
    if args.dataset:
        check_references(tasks, reference_is_right)
    held_out = None if args.dataset else tasks[:300]
    return split_tasks(tasks, reader.evaluation(), args.eval_size, lambda task: task.question, held_out)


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


def is_dropped(args: Args, group: list[Episode]) -> bool:
    """DAPO's filter of groups whose rewards hardly vary."""
    if args.min_group_std is None and not args.max_resamples:
        return False
    rewards = [episode.reward for episode in group if not episode.failed]
    return reward_std(rewards) <= (args.min_group_std or 0)


def compute_advantages(args: Args, groups: list[list[Episode]]) -> list[tuple[Episode, float]]:
    """Each episode that enters the loss, with the advantage of all its tokens. An episode counts once, however long."""
    groups = graded(groups)  # without episodes that failed, which have no reward
    batch_std = reward_std([episode.reward for group in groups for episode in group])
    scored = []
    for group in groups:
        if is_dropped(args, group):
            continue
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
    return batch_metrics(groups, step, in_loss=len(compute_advantages(args, groups)))


def evaluate(args: Args, chat: Chat, engine: Engine, tasks: list[Task]) -> tuple[dict[str, float], list[Episode]]:
    groups = gather_groups(rollout(args, chat, engine, dict(enumerate(tasks)), greedy=True))
    episodes = [group[0] for group in groups]
    return eval_metrics(episodes), episodes


# ---- The loop ----


def main(args: Args) -> None:
    resolve_args(args)
    chat = load_chat(args)
    tasks, eval_tasks = load_tasks(args, chat)
    if args.inspect:
        for task in tasks[:2]:
            if args.task:
                show_task(args, chat, task)
            else:
                say(f"\n{chat.decode(chat.prompt(Environment(task).prompt()))}«trained: each sampled reply»\n{task}")
        return

    run = Run(args, {"the tasks' fingerprint": derive_seed(tasks)}, len(tasks), args.tasks_per_step)
    policy = load_policy(args)
    reference = load_reference(args, policy) if args.kl_coef else None
    optimizer = make_optimizer(args, policy)
    if run.resumed:
        run.restore(training_tensors(policy.model, optimizer))
    engine = start_engine(args, chat, policy, run.folder)
    sync_weights(args, engine, policy, run.step)
    feed = open_feed(run, engine, policy, tasks, lambda batch: rollout(args, chat, engine, batch))
    if not run.resumed:
        if run.evaluates:
            run.record_evaluation(*evaluate(args, chat, engine, eval_tasks))
        run.log()

    while run.next_step():
        with run.timed("time/rollout"):
            groups = feed.take()  # a new batch, or with --free-running the groups that are ready; every rank gets all
            for _ in range(args.max_resamples):  # DAPO's dynamic sampling
                missing = args.tasks_per_step - sum(not is_dropped(args, group) for group in groups)
                if missing:
                    groups += feed.take(missing)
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
            run.record_evaluation(*evaluate(args, chat, engine, eval_tasks))
        run.log()
        check_health(args, run.metrics, run.state["strikes"])  # counts bad steps in a row, and stops the run
        if run.saves:
            run.save(training_tensors(policy.model, optimizer))

    run.finish()
    if run.step > 0:
        export(policy.model, chat, run.folder / "final")


if __name__ == "__main__":
    run_program(lambda: main(parse_args(Args)))
