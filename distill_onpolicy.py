"""On-policy distillation: a student samples on any task, and learns a teacher's distribution at its own tokens.

With p the student's and q the teacher's distribution of the next token, `--loss` chooses each sampled token's term:

    forward-kl: sum over the vocabulary of q log(q / p)                          exact_kl
    reverse-kl: sum over the vocabulary of p log(p / q)                          exact_kl
    sampled-reverse-kl: PPO's loss, with log(q / p) of the token as advantage    distillation_loss
    loss = mean over tokens of that term + reward_coef x GRPO's term             backward

Without `--teacher` this is self-distillation: the teacher is the frozen starting model, and reads the task's
demonstration as a hint. Against grpo_multistep.py, the method is the section "The teacher", `Student`, `play_group`,
`build_rows` and the functions above.

    accelerate launch distill_onpolicy.py
    accelerate launch distill_onpolicy.py --config configs/distill_onpolicy/standard.yaml --task my_task.py

The method is GKD's (arXiv 2306.13649), and self-distillation is SDFT's (arXiv 2601.19897). Departures: every reply is
the student's own; both distributions are taken at the sampling temperature; and SDFT's teacher follows the student as
a moving average, where this one stays as it began.
"""

import bisect
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from runtime import adapters
from runtime.chat.exported import as_trained
from runtime.chat.masking import own_call
from runtime.chat.template import Chat, load_chat
from runtime.engine import client, colocated, evaluation, feeds, resolve, sampler, scheduler, servers
from runtime.model import export, forward_check, hardware, models, packing
from runtime.model.logprobs import TokenLogprobs
from tasks.contract import Task, load_task_file, read_tasks, split_tasks
from utils import flags, health, job, lifetime, metrics
from utils.chat import alternating
from utils.checkpoint import weights_digest
from utils.config import name_values, parse_args
from utils.episodes import Episode, NoReward, Request, Row, graded, own_groups
from utils.errors import require
from utils.flags import Beta, DualClip, Temperature
from utils.job import say
from utils.run import Run, follow_schedule

Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]


@dataclass
class Args(flags.TaskFlags, flags.OverlapFlags, flags.EvaluationFlags, flags.RLFlags):
    """On-policy distillation on a task file. With no flags, a small model learns a calculator from a larger one."""

    teacher: str | None = None  # model to learn from, with the tokens of --model (default: --model, after a hint)
    loss: Literal["forward-kl", "reverse-kl", "sampled-reverse-kl"] = "forward-kl"  # the first two are exact
    reward_coef: NonNegativeFloat = 0.0  # weight of GRPO's term; at 0 the rewards are only logged

    tasks_per_step: PositiveInt = 8  # problems (prompts) in a step, over all ranks
    group_size: PositiveInt = 8  # episodes of each problem; 1 is enough without --reward-coef
    temperature: Temperature = 1.0  # sampling temperature in training
    max_response_tokens: PositiveInt = 1024  # most tokens sampled in one turn
    max_episode_tokens: PositiveInt | None = None  # most tokens sampled in all turns (default: what the context holds)
    max_turns: PositiveInt = 8  # most replies in one episode

    std_level: Literal["group", "batch", "none"] = "group"  # divide advantages by the std of these rewards
    mask_truncated: bool = False  # no loss on episodes that ran out of tokens or turns; they stay in the baseline
    clip_low: NonNegativeFloat = 0.2  # PPO's epsilon: the importance ratio is clipped below at 1 - this
    clip_high: NonNegativeFloat = 0.2  # and above at 1 + this
    dual_clip: DualClip = 3.0  # cap on that ratio where the advantage is negative; above 1
    aggregation: Aggregation = "token-mean"  # how token losses are averaged; each turn counts as a sequence

    learning_rate: NonNegativeFloat | None = None  # peak learning rate (default: 1e-6, or 1e-5 with LoRA)
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)  # AdamW's beta1 and beta2
    weight_decay: NonNegativeFloat = 0.01  # AdamW's weight decay
    max_grad_norm: NonNegativeFloat = 1.0  # the gradient's norm is clipped to this; 0 only measures it
    minibatches: PositiveInt = 1  # mini-batches that a step is split into, with an optimizer step each
    updates_per_batch: PositiveInt = 1  # times that each sampled batch is trained on, as PPO's epochs

    # The other flags are in utils/flags.py. These have defaults of their own here.

    demo = "configs/distill_onpolicy/demo.yaml"  # taken by a run that is given no task, data or preset
    output_dir: str = "runs/distill_onpolicy"


def resolve_args(args: Args) -> None:
    """Fill in each `auto` and refuse flags that cannot work together."""
    if args.learning_rate is None:
        args.learning_rate = 1e-5 if args.lora_rank else 1e-6
    resolve.fill_in(args, teacher=args.teacher or args.model, distributions=args.loss != "sampled-reverse-kl")
    resolve.check_overlap(args, args.rollout, args.sync_interval)
    require(args.minibatches <= args.tasks_per_step, "--minibatches splits whole groups: raise --tasks-per-step")
    require(args.group_size > 1 or not args.reward_coef, "--reward-coef needs a baseline: raise --group-size")


def load_tasks(args: Args, chat: Chat) -> tuple[list[Task], dict[str, list[Task]]]:
    """Training problems, and the evaluation sets by name. The prompts, tools and reward are in the file of `--task`."""
    file = load_task_file(args, chat, args.max_model_len, args.max_response_tokens)
    return split_tasks(args, read_tasks(args, file))


# ---- The teacher ----

HINT = "\n\nThese replies solve it:\n{demonstration}\n\nNow solve it yourself."


class Pair(NamedTuple):
    """One sequence as each model reads it. Both have the same trained tokens."""

    student: Row
    teacher: Row


class Teaching(NamedTuple):
    """What the exact KL needs for one micro-batch."""

    loss: str
    model: TokenLogprobs  # whose head is gathered
    states: torch.Tensor  # [tokens, the teacher's hidden size]


def prompts_alike(chat: Chat, other: Chat) -> bool:
    conversation = alternating(["A question.", "A reply.", "Another question."])
    for messages in (conversation, [{"role": "system", "content": "A rule."}, *conversation]):
        if chat.prompt(messages) != other.prompt(messages):
            return False
    return own_call(chat) == own_call(other)  # how each shows a tool, and writes a call


def check_teacher(args: Args, chat: Chat) -> None:
    """The teacher reads the student's very tokens. If it expects another end of turn, replies grow without end."""
    assert args.teacher
    teacher = Chat(args.teacher, flag="--teacher")
    teacher.set_template_kwargs(name_values(args.chat_template_kwargs, "--chat-template-kwargs"))
    require(chat.has_tokens_of(teacher), f"--teacher {args.teacher} has other token ids than --model {args.model}")
    if teacher.tokenizer.chat_template:
        fits = prompts_alike(chat, teacher) and set(teacher.stop_ids) <= set(chat.stop_ids)
        mend = f"--chat-template {args.teacher}"
    else:
        fits = chat.end_of_reply() in teacher.stop_texts
        mend = "--chat-template configs/chat_templates/plain.jinja"
    problem = f"--teacher {args.teacher} writes the prompt or the end of a turn differently than --model does"
    require(fits, f"{problem}: give the student its form with {mend}")


def load_teacher(args: Args) -> TokenLogprobs:
    """Frozen, and sharded as the student is."""
    own = replace(args, model=args.teacher or args.model)
    config, card = hardware.model_config(own.model), hardware.find_card()
    if hardware.attention_obstacle(own.attention, config, own.dtype, card):  # it may be of another family
        own.attention = hardware.best_attention(config, own.dtype, card)  # type: ignore[assignment]
    return load_policy(own, trainable=False)


def add_hint(episodes: list[Episode], demonstration: Episode) -> None:
    messages = demonstration.messages[demonstration.prompt_messages :]
    replies = [message["content"] for message in messages if message["role"] == "assistant"]
    for episode in episodes:
        if replies and "error" not in demonstration.info:
            episode.info["hint"] = HINT.format(demonstration="\n".join(replies))
        elif not episode.failed:
            episode.fail(NoReward(f"there is no hint: {demonstration.info.get('error', 'the demonstration is empty')}"))


def with_hint(chat: Chat, row: Row, hint: list[int]) -> Row:
    """The hint's tokens go at the end of the prompt's last message, before what the template writes after that."""
    prompt = row.tokens[: row.trained[0]]
    any_prompt = chat.prompt([{"role": "user", "content": "§"}])
    place = len(prompt) - packing.common_prefix(prompt[::-1], any_prompt[::-1])
    return Row(row.tokens[:place] + hint + row.tokens[place:], [position + len(hint) for position in row.trained], {})


def readable_part(row: Row, teacher: TokenLogprobs, hint_length: int) -> Row:
    """The teacher may have fewer positions, and a student whose head is padded may sample an id that it lacks."""
    embedded = teacher.model.get_input_embeddings().weight.shape[0]
    known = next((position for position, token in enumerate(row.tokens) if token >= embedded), len(row.tokens))
    count = bisect.bisect_left(row.trained, min(known, hardware.longest_sequence(teacher.model.config) - hint_length))
    return Row(row.tokens, row.trained[:count], {name: column[:count] for name, column in row.values.items()})


# ---- The policy and the engine ----


class Student(TokenLogprobs):
    def forward(  # type: ignore[override]
        self, tree: packing.Tree, temperature: float = 1.0, teacher: Teaching | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each trained token's log-prob, and with a `teacher` the exact KL at its place. Both are [tokens]."""
        if teacher is None:
            return super().forward(tree, temperature)

        def compare(states: torch.Tensor, teacher_states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            logits = self.logits(states, temperature)  # [chunk, vocabulary]
            logprobs = -torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            kl = exact_kl(teacher.loss, logits, teacher.model.logits(teacher_states, temperature))
            return torch.stack([logprobs, kl], dim=1)

        scores = self.in_chunks(compare, self.states(tree), teacher.states, tree.targets)  # [tokens, 2]
        return scores[:, 0].clone(), scores[:, 1].clone()  # FSDP cannot hook a view


def load_policy(args: Args, trainable: bool = True) -> TokenLogprobs:
    """The model, sharded over all ranks by FSDP. Calling it gives the log-probs of the tokens that have a loss."""
    model = models.load_pretrained(args)
    model.requires_grad_(trainable)
    blocks = models.transformer_blocks(model)
    if args.lora_rank and trainable:
        model = models.add_lora(args, model, args.seed)
    policy = Student(model, args.logit_chunk_tokens).eval()  # with dropout, trainer and sampler would disagree
    if args.compile:
        policy.compile_with_head(blocks)
    if args.gradient_checkpointing:  # around the compiled block: the other way round, nothing would be compiled
        for block in blocks:
            models.recompute_activations(block)
    compute_dtype = getattr(torch, args.dtype)
    for module in [*blocks, policy]:  # the model reaches the GPU one block at a time
        fully_shard(
            models.cast_weights(module, frozen_dtype=compute_dtype),  # trained weights are fp32
            mesh=job.device_mesh(),
            mp_policy=MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32),
            offload_policy=CPUOffloadPolicy(pin_memory=job.ON_GPU) if args.cpu_offload else OffloadPolicy(),
            reshard_after_forward=True,  # the root too, or a no-grad forward leaves it unsharded and stale
        )
    forward_check.prove_forward(policy, exact=args.dtype == "float32")
    return policy


def make_optimizer(args: Args, policy: TokenLogprobs) -> torch.optim.Optimizer:
    assert args.learning_rate is not None
    parameters = models.trainable_parameters(policy)
    return torch.optim.AdamW(
        parameters, args.learning_rate, args.adam_betas, weight_decay=args.weight_decay, fused=True
    )


def vllm_settings(args: Args) -> dict[str, Any]:
    return {
        "model": adapters.base_model(args.model),
        "dtype": args.engine_dtype,
        "max_model_len": args.max_model_len,
        "enable_prefix_caching": args.prefix_caching,
        "tensor_parallel_size": args.tensor_parallel_size,
        "logprobs_mode": "processed_logprobs",  # after temperature, as the trainer computes them
        "generation_config": "vllm",  # ignore the model's own top-k, top-p and penalties
        "language_model_only": True,  # of a model that also takes images
        "seed": args.seed,
        **servers.device_settings(args),
    }


class ColocatedVLLM(colocated.ColocatedEngine):
    """vLLM in this rank's process. It sleeps while the trainer works, which frees its GPU memory."""

    def __init__(self, args: Args, stop_ids: list[int]) -> None:
        llm = colocated.import_vllm().LLM(
            **vllm_settings(args),
            distributed_executor_backend="external_launcher",  # one engine for each rank
            enable_sleep_mode=job.ON_GPU,
            skip_tokenizer_init=True,
        )
        super().__init__(llm, stop_ids)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.wake(["weights"])
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self.checked(weights)})
        self.finish_reload()  # raises if a layer did not get all its weights
        self.wake(["kv_cache"])  # only now, so that the gathered tensors had its room
        require(self.llm.reset_prefix_cache(), "vLLM kept prefixes that the old weights computed")


Engine = ColocatedVLLM | client.ServerClient | sampler.TransformersSampler


def start_engine(args: Args, chat: Chat, policy: TokenLogprobs, folder: Path) -> Engine:
    with lifetime.deadline(args.sync_timeout, "starting the engine", "--sync-timeout"):
        if args.rollout == "transformers":
            return sampler.TransformersSampler(args.model, args.engine_dtype, chat.stop_ids, policy.tree_limit)
        if args.rollout == "colocate":
            return ColocatedVLLM(args, chat.stop_ids)
        shapes = {name: weight.shape for name, weight in models.full_weights(policy, as_saved=True)}
        engine = client.ServerClient(shapes, args.engine_dtype, chat.stop_ids, args.tasks_per_step)
        if job.RANK == 0:
            settings = vllm_settings(args)
            urls = args.server_url or servers.start_servers(settings, args.num_engines, args.server_port, folder)
            engine.connect(urls, bucket_bytes=args.sync_bucket_mb * 2**20)  # one NCCL group: this rank and all servers
        return engine


def sync_weights(args: Args, engine: Engine, policy: models.Reference, version: int) -> None:
    """Give the engine the trainer's weights. `version` counts the steps that they have been trained for."""
    is_vllm = args.rollout != "transformers"
    weights = models.full_weights(policy, as_saved=is_vllm, dtype=args.engine_dtype)  # one at a time, with LoRA merged
    with lifetime.deadline(args.sync_timeout, "the weight sync", "--sync-timeout"):
        if isinstance(engine, client.ServerClient):
            engine.pause()  # running requests stand still, and new ones wait
            engine.broadcast(weights)  # over NCCL, from rank 0 to every GPU of every server
            engine.reset_prefix_cache()  # the old weights computed it
            engine.resume()
        else:
            engine.load_weights(weights)  # in this process, a copy is enough
    engine.version = version


# ---- Rollout ----


async def play(args: Args, engine: Engine, task: Task, episode: Episode, sample: int, **sampling: Any) -> None:
    """One episode. What the engine samples is never tokenised again. `env` has the task's own attributes too."""
    async with task.open(episode) as env:  # if the task's code raises or hangs, this episode fails, and no other
        episode.messages, episode.tokens = await env.prompt()
        for turn in range(args.max_turns):
            room, limit = episode.room(args.max_response_tokens, args.max_episode_tokens, args.max_model_len)
            if room <= 0:
                episode.truncate(limit)
                break
            seed = args.turn_seed(episode.group, sample, turn)
            request = Request(episode.tokens, room, seed=seed, group=episode.group, sample=sample, **sampling)
            completion = await engine.sample(request)
            completion, reply = env.read_reply(completion)  # an agent's `stop` may shorten it
            episode.add_turn(completion, reply)
            if not completion.finished:
                episode.truncate(limit)
            observation = await env.step(reply, completion.finished)  # this also runs the tools that the reply calls
            if observation is None:
                break
            episode.observe(observation.messages, observation.tokens)
        else:
            episode.truncate("--max-turns")
        episode.set_reward(await env.reward())
        episode.correct = await env.is_correct()


async def play_group(args: Args, engine: Engine, task: Task, group: int, evaluates: bool) -> list[Episode]:
    sampling = args.evaluation_sampling(args.temperature) if evaluates else {"temperature": args.temperature}
    episodes = [Episode(group) for _ in range(args.eval_samples if evaluates else args.group_size)]
    plays = [play(args, engine, task, episode, sample, **sampling) for sample, episode in enumerate(episodes)]
    needs_hint = not args.teacher and not evaluates
    demonstration = Episode(group)
    if needs_hint:
        plays.append(task.play_scripted(demonstration, lambda env: env.demonstration()))
    await engine.play_all(plays, args.concurrency, then=task.grading(episodes))  # if the task has a `grade_group`
    if needs_hint:
        add_hint(episodes, demonstration)
    return episodes


def rollout(args: Args, engine: Engine, tasks: dict[int, Task], evaluates: bool = False) -> scheduler.Batch:
    """Start to roll out this rank's share of `tasks`, which are keyed by the number of their group."""
    groups = own_groups(list(tasks), args.rollout)
    return scheduler.start_batch(args, [play_group(args, engine, tasks[group], group, evaluates) for group in groups])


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
            scored.append((episode, advantage))
    return scored


def minibatch_of(args: Args, scored: list[tuple[Episode, float]], number: int) -> list[tuple[Episode, float]]:
    """The groups are dealt to the mini-batches in turn. Their advantages stay those of the whole step."""
    groups = sorted({episode.group for episode, _ in scored})
    dealt = groups[number :: args.minibatches]
    return [(episode, advantage) for episode, advantage in scored if episode.group in dealt]


def token_weights(lengths: list[int], aggregation: str, max_length: int) -> list[float]:
    """A token's weight in each of an update's sequences. With these, any micro-batches sum to the same loss."""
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


def build_rows(
    args: Args, chat: Chat, teacher: TokenLogprobs, groups: list[list[Episode]], minibatch: int = 0
) -> list[Pair]:
    """The sequences of one update. An episode with no advantage trains too."""
    scored = minibatch_of(args, compute_advantages(args, groups), minibatch)
    lengths = [len(turn.logprobs) for episode, _ in scored for turn in episode.turns]
    weights = token_weights(lengths, args.aggregation, args.max_response_tokens)  # one for each turn
    pairs = []
    for episode, advantage in scored:
        own_weights, weights = weights[: len(episode.turns)], weights[len(episode.turns) :]
        hint = [] if args.teacher else chat.encode(chat.escape(episode.info["hint"]))
        for whole in episode.rows(advantage=advantage, weight=own_weights):
            row = readable_part(whole, teacher, len(hint))
            if row.trained:
                pairs.append(Pair(row, with_hint(chat, row, hint) if hint else row))
    if unread := sum(lengths) - sum(len(pair.student.trained) for pair in pairs):
        say(f"warning: {unread} of {sum(lengths)} tokens have no loss, as they lie past the teacher's positions or ids")
    return pairs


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


def exact_kl(loss: str, logits: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
    """[tokens], from two of [tokens, vocabulary]. Where one head is padded further, its extra ids are no tokens."""
    size = min(logits.shape[1], teacher_logits.shape[1])
    log_p = logits[:, :size].log_softmax(-1)
    log_q = teacher_logits[:, :size].log_softmax(-1)
    if loss == "forward-kl":
        return (log_q.exp() * (log_q - log_p)).sum(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def distillation_loss(
    args: Args, policy: TokenLogprobs, teacher: Any, batch: packing.MicroBatch, teacher_tree: packing.Tree
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each token's log-prob, its loss, and its KL or the estimate of that. All are [tokens]."""
    if args.loss == "sampled-reverse-kl":
        logprobs, _ = policy(batch.tree, args.temperature)
        teacher_logprobs, _ = teacher(teacher_tree, args.temperature)
        kl = logprobs.detach() - teacher_logprobs
        token_losses, _, _ = ppo_loss(args, logprobs, batch.values["sampler_logprob"], advantages=-kl)
        return logprobs, token_losses, kl
    teacher.unshard()  # its embedding and its head, which the backward pass needs again; its blocks stay sharded
    logprobs, kl = policy(batch.tree, args.temperature, Teaching(args.loss, teacher, teacher.states(teacher_tree)))
    return logprobs, kl, kl


def backward(args: Args, policy: TokenLogprobs, teacher: Any, pairs: list[Pair]) -> dict[str, float]:
    """Accumulate the gradient of one update's loss, over this rank's micro-batches."""
    sums: dict[str, float] = defaultdict(float)
    rows = [pair.student for pair in pairs]
    trained_tokens = sum(len(row.trained) for row in rows)  # those that have a loss
    longest_hint = max(len(pair.teacher.tokens) - len(pair.student.tokens) for pair in pairs)
    tree_limit = min(policy.tree_limit, teacher.tree_limit - longest_hint)  # both get the same micro-batches
    # All ranks hold all rows; each packs its own share. A micro-batch is a tree in which each prefix stands once.
    for places in packing.own_micro_batches(rows, args.microbatch_tokens, tree_limit, args.share_prefixes):
        batch = packing.micro_batch([rows[place] for place in places], list(rows[0].values), args.share_prefixes)
        teacher_tree, _ = packing.micro_batch([pairs[place].teacher for place in places], share=args.share_prefixes)
        old_logprobs, weights = batch.values["sampler_logprob"], batch.values["weight"]  # [tokens], as are all below
        logprobs, imitation, kl = distillation_loss(args, policy, teacher, batch, teacher_tree)
        policy_loss, _, _ = ppo_loss(args, logprobs, old_logprobs, batch.values["advantage"])
        loss = (weights * (imitation + args.reward_coef * policy_loss)).sum()
        (loss * job.WORLD_SIZE).backward()  # FSDP averages over ranks, and the weights already span them

        sums["loss"] += loss.item()
        sums["loss/teacher_kl"] += (weights * kl).sum().item()
        sums["loss/policy"] += (weights * policy_loss).sum().item()
        sums["sampler/logprob_gap"] += (logprobs - old_logprobs).abs().sum().item() / trained_tokens
        sums["tokens/forward"] += len(batch.tree.tokens)
    teacher.reshard()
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
    teacher: TokenLogprobs,
    optimizer: torch.optim.Optimizer,
    minibatches: list[list[Pair]],
) -> dict[str, float]:
    updates = []
    for _ in range(args.updates_per_batch):
        for pairs in filter(None, minibatches):
            with models.one_update(policy, args.keeps_gathered):
                losses = backward(args, policy, teacher, pairs)
            grad_norm = optimizer_step(args, policy, optimizer)
            updates.append(losses | {"grad_norm": grad_norm})
    return metrics.update_metrics(updates)


def episode_metrics(args: Args, groups: list[list[Episode]], step: int) -> dict[str, float]:
    return metrics.batch_metrics(groups, step, in_loss=len(compute_advantages(args, groups)))


# ---- The loop ----


def main(args: Args) -> None:
    resolve_args(args)
    chat = load_chat(args)
    if args.teacher:
        check_teacher(args, chat)
    tasks, eval_sets = load_tasks(args, chat)
    file = tasks[0].file
    require(args.teacher or file.demonstrates, f"{file.path} has no `demonstration()` for a hint: give a --teacher")
    if args.inspect:
        for task in tasks[:2]:
            task.show()
        return

    job.join_ranks(args.longest_wait, core_share=0.5 if args.overlaps else 1.0)
    run = Run(
        args,
        script=__file__,
        task_files=file.sources,
        trained_rows=file.trained_rows,
        prompting=file.tool_format.prompting,
        data=(tasks,),  # a resume must find the same
        batch_size=args.tasks_per_step,
        max_steps=args.total_steps,
        max_items=args.max_items(len(tasks)),
        fixed=["teacher", *file.fixed_flags],
    )
    policy = load_policy(args)
    if run.planned_steps:
        export.rehearse(policy.model, chat.tokenizer, chat.stop_ids, run.folder, args.export_dtype)
    teacher = load_teacher(args)
    digest = weights_digest(args.teacher or args.model)
    require(run.state.setdefault("teacher", digest) == digest, "cannot resume: the teacher's weights have changed")
    has_states = not (policy.uses_models_head or teacher.uses_models_head)
    problem = "the exact KL needs logits that follow from hidden states, and a model's do not"
    require(has_states or args.loss == "sampled-reverse-kl", f"{problem}: use --loss sampled-reverse-kl")
    optimizer = make_optimizer(args, policy)
    run.register(policy, optimizer)  # for the checkpoints; a further optimizer goes here too
    if run.resumed:
        run.restore()
    engine = start_engine(args, chat, policy, run.folder)
    sync_weights(args, engine, policy, run.step)
    feed = feeds.open_feed(args, run, engine, policy, tasks, lambda batch: rollout(args, engine, batch))
    evaluator = evaluation.Evaluator(args, run, eval_sets, lambda batch: rollout(args, engine, batch, evaluates=True))
    alarms = health.Alarms(args, run, least_lag=int(args.overlap))
    if not run.resumed:
        if run.evaluates:
            run.record_evaluation(*evaluator.evaluate())
        run.log()
        cause = health.outage([run.evaluated])
        require(not cause, cause)

    while run.next_step():
        with run.timed("time/rollout"):
            groups = feed.take()  # a new batch, or with --free-running the groups that are ready; every rank gets all
        if cause := health.outage(groups):
            feed.take_back()  # a resume reruns these problems
        else:
            feed.look_ahead()  # with --overlap, the next batch is sampled while this one trains
            run.record(episode_metrics(args, groups, run.step), groups)

            run.record(follow_schedule(args, optimizer, run.step, run.planned_steps))
            with run.timed("time/train"):
                if isinstance(engine, ColocatedVLLM):
                    engine.sleep(keep_weights=not run.syncs(args.sync_interval))  # a sync or a request wakes it
                minibatches = [build_rows(args, chat, teacher, groups, number) for number in range(args.minibatches)]
                run.record(train(args, policy, teacher, optimizer, minibatches))
            with run.timed("time/rollout"):
                feed.wait()  # with --overlap, an episode keeps one version of the weights
            with run.timed("time/sync"):
                if run.syncs(args.sync_interval):  # at that interval, and before each evaluation or checkpoint
                    sync_weights(args, engine, policy, run.step)
            run.stop_clock()  # time/step leaves out what follows

            if run.evaluates:
                run.record_evaluation(*evaluator.evaluate())
            run.log()
            alarms.warn_if_stuck(learns_without_rewards=True)
            cause = alarms.cause(run.metrics, groups)  # a bad gradient or a broken sync ends the run here, unsaved
        if run.saves or cause:
            run.save()
        require(not cause, cause)

    run.finish()
    if run.step > 0:
        tokenizer = as_trained(chat, **run.prompting)
        export.write_model(policy.model, tokenizer, chat.stop_ids, run.folder / "final", args.export_dtype)


if __name__ == "__main__":
    lifetime.run_program(lambda: main(parse_args(Args)))
