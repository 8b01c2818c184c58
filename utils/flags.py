"""The operational flags, in groups that each recipe's `Args` inherits. The command line has no nesting."""

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from utils import job
from utils.formats import Dialect
from utils.seeds import derive_seed
from utils.sources import Source

# The flags that most often decide which data a run trains on.
DATA_FLAGS = re.compile(
    r".*(dataset|graph|_column|_split|subset|revision|template|held_out|_rule|_share$|max_model_len|mailbox|task$|task_args).*"
)
NAMES_DATA = "names a task or data"  # a run that is given such a flag does not take the demo's preset
DataName = Annotated[str | None, NAMES_DATA]
TaskName = Annotated[str, NAMES_DATA]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
GroupSize = Annotated[int, Field(ge=2)]  # an episode's baseline is its group's mean
Temperature = Annotated[float, Field(ge=0.01)]  # vLLM would raise a lower one, and the trainer would not
DualClip = Annotated[float, Field(gt=1)]
Decay = Literal["cosine", "linear", "sqrt", "none"]
SplitRule = Literal["problems", "sample", "shuffle", "permutation"]
Tracker = Literal["wandb", "tensorboard", "mlflow", "swanlab"]


@dataclass
class RunFlags:
    """Where a run is stored, and how often. See docs/runs.md, and docs/editing.md to change the script."""

    demo: ClassVar[str | None] = None  # the preset of a run that is given no task, data or preset
    offered: ClassVar[frozenset[str] | None] = None  # the flags of a program that takes only some; None is all

    config: str | None = None  # YAML or JSON file of these flags (a preset); the command line overrides it
    output_dir: str = "runs/run"  # folder for metrics, transcripts, checkpoints and the final model
    resume: bool = False  # continue from the newest complete checkpoint in --output-dir, or start if there is none
    inspect: bool = False  # check the data and show the first examples; load no weights
    seed: NonNegativeInt = 0  # seeds the order of the data, the sampling and any new weights
    eval_interval: NonNegativeInt = 50  # steps between evaluations, besides the first and the last; 0 turns all off
    save_interval: NonNegativeInt = 10  # steps between checkpoints, besides the last; 0 saves only at a failure
    async_save: bool = True  # write checkpoints in the background, where the host has room for a copy
    keep_checkpoints: NonNegativeInt = 2  # how many of the newest checkpoints stay; 0 keeps all
    logger: tuple[Tracker, ...] = ()  # where to log besides the console and the output folder
    project: str = "cleanrft"  # the tracker's project
    run_name: str | None = None  # the tracker's name for the run (default: the output folder's name)
    patience: PositiveInt = 3  # bad steps in a row that stop the run: NaN gradient, log-prob mismatch, failures


@dataclass
class DataFlags:
    """What to train and evaluate on, and for how long."""

    total_steps: NonNegativeInt | None = None  # steps to train; 0 only evaluates (default: as --epochs allows)
    epochs: PositiveFloat | None = None  # epochs to train; the earlier limit wins (default: 1, without --total-steps)
    dataset: DataName = None  # Hub id, file or folder to train on (default: generated rows)
    eval_dataset: DataName = None  # Hub id, file or folder to evaluate on (default: held-out training rows)
    dataset_subset: str | None = None  # subset of a Hub data set or of a folder, such as `main`
    eval_subset: str | None = None  # subset of the evaluation set; "" is none (default: as --dataset-subset)
    dataset_revision: str | None = None  # revision of the training set on the Hub
    dataset_split: str = "train"  # split of the training set, on the Hub or in a folder
    eval_split: str = "test"  # split of the evaluation set, on the Hub or in a folder
    eval_share: Share = 0.1  # share of the rows that is held out and never trained on, where no set is given
    max_held_out: NonNegativeInt = 0  # most problems to hold out, for large data; 0 sets no limit
    split_rule: SplitRule = "problems"  # how to draw the held-out split; other values repeat earlier releases'
    eval_size: NonNegativeInt = 200  # most rows of each set that an evaluation takes; 0 takes all
    decimal_mark: Literal["auto", "point", "comma"] = "auto"  # in a CSV with semicolons (auto: stop if unclear)
    tsv_quotes: Literal["auto", "quoting", "text"] = "auto"  # whether " wraps TSV cells (auto: yes; stop if unclear)

    def source(self, name: str, split: str, subset: str | None = None, revision: str | None = None) -> Source:
        is_earlier_run = self.split_rule != "problems"  # it must find the rows that it began with
        dialect = Dialect(self.decimal_mark, self.tsv_quotes, last_column_wins=is_earlier_run)
        return Source(name, split, subset, revision, dialect)

    def training_source(self, name: str) -> Source:
        return self.source(name, self.dataset_split, self.dataset_subset, self.dataset_revision)

    def evaluation_source(self, name: str) -> Source:
        subset = self.dataset_subset if self.eval_subset is None else self.eval_subset
        return self.source(name, self.eval_split, subset or None)

    def max_items(self, size: int) -> float:
        """How many items a run may take of data that has `size`."""
        if self.epochs is not None:
            return math.ceil(self.epochs * size)
        return size if self.total_steps is None else math.inf


@dataclass
class ModelFlags:
    """The model, and its memory in training."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Hub id or folder of a chat model, or a LoRA export
    chat_template: str | None = None  # Jinja file, or a model whose template to take; the export keeps it
    chat_template_kwargs: tuple[str, ...] = ()  # the template's options, such as enable_thinking=false
    tool_call_newlines: bool = False  # put newlines inside <tool_call> tags, if the model has no format of its own
    max_model_len: PositiveInt = 4096  # longest sequence: prompt, replies and observations together
    lora_rank: NonNegativeInt = 0  # rank of LoRA adapters on all linear layers; 0 trains every weight
    lora_alpha: PositiveFloat = 32.0  # the adapters are scaled by alpha / rank
    lora_targets: tuple[str, ...] = ()  # only these linear layers get adapters, such as q_proj v_proj
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"  # compute type (auto: bfloat16 on GPUs that have it)
    export_dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of final/; 16 bits round small updates away
    attention: Literal["auto", "sdpa", "flex_attention", "eager"] = "auto"  # kernel (auto: the fastest that fits)
    gradient_checkpointing: bool = False  # recompute activations in the backward pass, to save memory
    compile: bool = False  # run the blocks and the head through torch.compile, which slows the first steps
    cpu_offload: bool = False  # keep weights, gradients and optimizer state in host memory
    microbatch_tokens: PositiveInt = 2048  # most tokens in one micro-batch; a longer sequence gets its own
    logit_chunk_tokens: PositiveInt = 512  # tokens whose logits are held at once
    share_prefixes: bool = True  # compute a prefix once for all sequences that have it; the gradient is the same
    keep_gathered: Literal["auto", "on", "off"] = "auto"  # gather weights once an update (auto: on one rank, no LoRA)

    @property
    def keeps_gathered(self) -> bool:
        """The whole weights are a copy, also on one rank. With LoRA it would double what the model takes."""
        if self.keep_gathered == "auto":
            return job.WORLD_SIZE == 1 and not self.lora_rank and not self.cpu_offload
        return self.keep_gathered == "on"


@dataclass
class ScheduleFlags:
    """How the learning rate changes over the run."""

    warmup_steps: NonNegativeInt = 0  # steps over which the learning rate rises to --learning-rate
    decay: Decay = "none"  # how the learning rate falls
    decay_share: Share | None = None  # final share of the steps that decays, after a plateau (default: no plateau)
    min_lr_factor: Share = 0.0  # the learning rate decays towards this share of its peak


@dataclass
class EpisodeFlags:
    """The time that episodes may take."""

    episode_timeout: PositiveFloat = 3600.0  # seconds that one batch of episodes may take
    rollout_timeout: PositiveFloat | None = 600.0  # seconds for the task's code in one episode, without sampling
    debug: bool = False  # for breakpoint(): run one episode at a time, without time limits


@dataclass
class EngineFlags(EpisodeFlags):
    """The engine that samples, and the sync of its weights."""

    rollout: Literal["auto", "colocate", "server", "transformers"] = "auto"  # sampler (auto: colocate if vLLM is there)
    engine_dtype: Literal["auto", "bfloat16", "float32"] = "auto"  # the sampler's dtype (auto: as --dtype)
    engine_memory_share: PositiveShare | None = None  # vLLM's share of a GPU (default: what the trainer leaves)
    engine_cpu_cache_gb: PositiveFloat = 1.0  # size of vLLM's KV cache on a CPU
    enforce_eager: bool = False  # run vLLM without compilation and CUDA graphs; always so on a CPU
    prefix_caching: bool = True  # let vLLM reuse the KV cache of prefixes that it has seen
    vllm_args: tuple[str, ...] = ()  # further settings of vLLM, each as name=value, such as kv_cache_dtype=fp8
    num_engines: PositiveInt = 1  # vLLM servers to start, on the GPUs that the trainer does not use
    tensor_parallel_size: PositiveInt = 1  # GPUs of each server
    server_url: tuple[str, ...] = ()  # use these running servers and start none
    server_port: NonNegativeInt = 0  # port of the first server, with the others after it; 0 takes free ports
    sync_interval: PositiveInt = 1  # steps between weight syncs; an evaluation or a checkpoint also syncs
    sync_bucket_mb: PositiveInt = 512  # size of one NCCL broadcast to the servers
    max_concurrent_episodes: PositiveInt | None = None  # episodes at once on a rank (default: 1024 per engine)
    sync_timeout: PositiveFloat = 1200.0  # seconds that a weight sync, or the start of the engines, may take
    max_logprob_gap: PositiveFloat | None = None  # log-prob mismatch to stop at (default: 0.005 in fp32, else 0.1)
    gap_per_lag: NonNegativeFloat = 0.5  # further mismatch allowed for each step of staleness

    @property
    def concurrency(self) -> int:
        """The most episodes that a rank runs at once."""
        if self.debug:
            return 1
        return self.max_concurrent_episodes or 1024 * (len(self.server_url) or self.num_engines)

    @property
    def longest_wait(self) -> float:
        """Seconds for which a rank may have to wait for the others."""
        return self.episode_timeout + self.sync_timeout


@dataclass
class OverlapFlags:
    """Overlapped and asynchronous training, with --rollout server. See docs/scaling.md."""

    overlap: bool = False  # sample the next batch while this one trains, with a staleness of one step
    free_running: bool = False  # asynchronous training: sample without pause, and train on what is ready
    max_staleness: NonNegativeInt = 2  # most steps that a sample may be old when it is trained, in --free-running

    @property
    def overlaps(self) -> bool:
        return self.overlap or self.free_running


@dataclass
class SplitFlags(DataFlags):
    """Which problems are evaluated."""

    eval_sets: Annotated[tuple[str, ...], NAMES_DATA] = ()  # further evaluation sets, each as name=source
    eval_choice: Literal["sample", "first"] = "sample"  # which rows to take of a set larger than --eval-size


@dataclass
class EvaluationFlags(SplitFlags, EngineFlags):
    """How the evaluation samples."""

    eval_samples: PositiveInt = 1  # the k of avg@k and pass@k: episodes of each evaluation problem
    eval_temperature: NonNegativeFloat | None = None  # 0 is greedy (default: 0 for one sample, else --temperature)
    eval_top_p: PositiveShare = 1.0  # sample from the likeliest tokens that hold this probability; never in training
    eval_top_k: NonNegativeInt = 0  # sample from this many of the likeliest tokens; 0 takes all; never in training

    def evaluation_sampling(self, training_temperature: float) -> dict[str, Any]:
        is_plain = self.eval_samples == 1 and self.eval_top_p == 1 and not self.eval_top_k
        temperature = self.eval_temperature
        if temperature is None:
            temperature = 0.0 if is_plain else training_temperature
        return {"temperature": temperature, "top_p": self.eval_top_p, "top_k": self.eval_top_k}


@dataclass
class TaskFlags(SplitFlags, EpisodeFlags):
    """The task file, and how its rows and the model's calls are read."""

    task: TaskName = "calculator"  # path of a task file, or the name of one in tasks/; see docs/own_task.md
    task_args: tuple[str, ...] = ()  # arguments of the task's generate_rows and configure, each as name=value
    question_column: str = "question"  # column that the task reads as `question`
    answer_column: str = "answer"  # column that the task reads as `answer`
    tool_call_parser: str | None = None  # a tool parser of vLLM, by name (default: learned from the chat template)
    reasoning_parser: str | None = None  # a reasoning parser of vLLM (default: learned from the chat template)


@dataclass
class TrainFlags(ScheduleFlags, ModelFlags, RunFlags):
    """The groups that every recipe has."""


@dataclass
class RLFlags(EngineFlags, TrainFlags):
    """The sampled episodes."""

    keep_episodes: bool = False  # write every training episode to train/step_N.jsonl
    number_first_turn: bool = True  # only changes the sampling seeds; turn it off to repeat a CHORD run of 0.3

    def turn_seed(self, group: int, sample: int, turn: int) -> int:
        """Each sampled turn has a seed of its own, so no generator has to be saved."""
        place = (sample, turn) if turn or self.number_first_turn else (sample,)
        return derive_seed(self.seed, group, *place)
