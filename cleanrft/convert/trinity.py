"""A Trinity-RFT config as a preset. Its defaults are those of version 0.6.0."""

import importlib
import math
import re
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any

from cleanrft.convert.translation import Carry, Demand, Derive, Drop, Rule, Translation
from utils.errors import require
from utils.flags import Share

RECOGNISED_BY = "algorithm.* buffer.* explorer.*"
TASKS, EVALS = "buffer.explorer_input.taskset", "buffer.explorer_input.eval_tasksets"
EXPERTS = "buffer.trainer_input.auxiliary_buffers.*"
REPLAY = "buffer.trainer_input.experience_buffer.replay_buffer"
SELECTOR = f"{TASKS}.*_selector"
LOSS, OPTIMIZER = "algorithm.policy_loss_fn_args", "algorithm.optimizer"
ENGINE, JUDGE = "explorer.rollout_model", "explorer.auxiliary_models.0"
ACTOR = "trainer.trainer_config.actor_rollout_ref.actor"  # verl's own settings
WORKFLOW = f"{TASKS}.default_workflow_type buffer.explorer_input.default_workflow_type"
PASS_TOKENS = f"trainer.max_token_len_per_gpu trainer.ppo_max_token_len_per_gpu {ACTOR}.ppo_max_token_len_per_gpu"
SEQUENCE_PARALLEL = f"trainer.ulysses_sequence_parallel_size {ACTOR}.ulysses_sequence_parallel_size"
SCHEDULE = f"{OPTIMIZER}.lr_scheduler_type {OPTIMIZER}.warmup_style {ACTOR}.optim.warmup_style"
WARM_UP = f"{OPTIMIZER}.lr_warmup_steps {ACTOR}.optim.lr_warmup_steps"
LOGGERS = ("wandb", "tensorboard", "mlflow", "swanlab")
MATHS_WORKFLOWS = ("math_workflow", "math_boxed_workflow", "bots_math_boxed_workflow")
IN_ANY_ORDER = ("random", "shuffle", "sequential")  # selectors that look at no reward
REC_WEIGHTS = {
    "none": "none",
    "importance_sampling": "importance",
    "gspo_importance_sampling": "gspo-importance",
    "advantage": "advantage",
}
TURNS_AN_EPISODE = 5  # as the source's email example reckons
COLUMNS_FOUND_BY_NAME = {"question", "problem", "prompt"}, {"answer", "reward_model.ground_truth"}

RULES: list[Rule] = [
    Derive(f"algorithm.algorithm_type algorithm.policy_loss_fn {WORKFLOW}", "the recipe, and `--task`"),
    Demand("mode", ("both", "colocate"), "a run samples and trains"),
    Demand("stages.*", (), "each stage is a run of its own"),
    Carry("project", "project"),
    Carry("name", "run_name"),
    Derive("checkpoint_root_dir", "`--output-dir`, with the project and the name"),
    Carry("monitor.monitor_type", "logger", "tensorboard", {name: [name] for name in LOGGERS}),
    Carry("model.model_path", "model"),
    Derive("model.max_model_len model.max_prompt_tokens", "`--max-model-len`"),
    Carry("model.max_response_tokens", "max_response_tokens"),
    Carry(f"{TASKS}.rollout_args.temperature model.temperature", "temperature", 1.0),
    Demand(f"{TASKS}.rollout_args.top_p model.top_p", (1,), "the trainer must see the sampler's distribution"),
    Demand(f"{TASKS}.rollout_args.top_k model.top_k", (-1, 0), "the trainer must see the sampler's distribution"),
    Demand("model.repetition_penalty", (1,), "the trainer must see the sampler's distribution"),
    Derive(f"{ENGINE}.enable_thinking model.enable_thinking", "`--chat-template-kwargs`"),
    Carry("model.chat_template_path", "chat_template"),
    Demand(f"model.custom_chat_template {ENGINE}.chat_template", (), "a template goes in a file, for --chat-template"),
    Derive("model.lora_configs.0.lora_rank model.lora_configs.0.lora_alpha", "`--lora-rank`, `--lora-alpha`"),
    Derive("model.lora_configs.0.target_modules", "`--lora-targets`"),
    Demand("model.lora_configs.1.* model.lora_configs.0.path", (), "a run trains one new adapter"),
    # ---- Data ----
    Derive("buffer.total_steps buffer.total_epochs", "`--total-steps`, or else `--epochs`"),
    Derive("trainer.total_steps", "`--total-steps`, if it is the earlier limit"),
    Derive("buffer.batch_size algorithm.repeat_times", "`--tasks-per-step`, and `--group-size`, which must be given"),
    Derive(
        "buffer.train_batch_size",
        f"`--minibatches`, where it divides a step's episodes; for email `--groups-per-update`, at {TURNS_AN_EPISODE} "
        "turns an episode",
    ),
    Drop(f"{ACTOR}.ppo_mini_batch_size", "the source overwrites it with buffer.train_batch_size"),
    Derive(f"{ACTOR}.ppo_epochs", "`--updates-per-batch`"),
    Carry(f"{TASKS}.path", "dataset"),
    Carry(f"{TASKS}.subset_name", "dataset_subset"),
    Carry(f"{TASKS}.split", "dataset_split"),
    Derive(f"{TASKS}.format.prompt_key {TASKS}.format.response_key", "`--question-column`, `--answer-column`"),
    Carry(f"{EVALS}.0.repeat_times", "eval_samples", 1),
    Derive(
        f"{EVALS}.*.path {EVALS}.0.split {EVALS}.0.subset_name", "`--eval-dataset` or `--eval-sets`, with their split"
    ),
    Drop(f"{EVALS}.*", "held-out sets are read as the training set is, and the recipe says how they are sampled"),
    Drop(f"{TASKS}.format.system_prompt", "the task writes its own prompt"),
    Carry(f"{TASKS}.workflow_args.max_turns", "max_turns"),
    Demand(f"{TASKS}.reward_fn_args.enable_overlong_penalty", (False,), "a length penalty belongs in a task file"),
    Drop(f"*.default_reward_fn_type {TASKS}.reward_fn_args.* {TASKS}.workflow_args.*", "the task has its own reward"),
    Carry("explorer.eval_interval", "eval_interval", 100),
    Carry("trainer.save_interval", "save_interval"),
    Carry("trainer.max_checkpoints_to_keep", "keep_checkpoints", 0),
    # ---- Loss and optimizer ----
    Carry(f"{LOSS}.clip_range_low {LOSS}.epsilon_low {LOSS}.clip_range", "clip_low"),
    Carry(f"{LOSS}.clip_range_high {LOSS}.epsilon_high {LOSS}.clip_range", "clip_high"),
    Carry(f"{LOSS}.clip_ratio_c", "dual_clip", harmless=3),
    Carry("algorithm.loss_agg_mode", "aggregation", "token-mean"),
    Drop(f"{LOSS}.loss_agg_mode", "the source overwrites it with the algorithm's"),
    Derive("algorithm.kl_loss_fn algorithm.kl_loss_fn_args.kl_coef", "`--kl-estimator`, `--kl-coef`"),
    Demand("algorithm.kl_penalty_fn", ("none",), "the KL is in the loss, not in the reward"),
    Demand("algorithm.entropy_loss_fn", ("default", "mix", "none"), "the bonus is on sampled tokens"),
    Carry("algorithm.entropy_loss_fn_args.entropy_coef", "entropy_coef", harmless=0),
    Demand("algorithm.advantage_fn", ("grpo", "step_wise_grpo"), "advantages are group-relative"),
    Demand("algorithm.sample_strategy", ("default", "warmup", "mix"), "a step takes new groups only"),
    Carry("algorithm.advantage_fn_args.std_cal_level", "std_level", "group"),
    Carry("algorithm.advantage_fn_args.std_threshold", "min_group_std", harmless=-1),
    Carry("algorithm.advantage_fn_args.enable_step_norm", "step_norm", harmless=False),
    Carry(f"{OPTIMIZER}.lr {ACTOR}.optim.lr", "learning_rate", 1e-6),
    Carry(f"{OPTIMIZER}.betas {ACTOR}.optim.betas", "adam_betas", (0.9, 0.999)),
    Carry(f"{OPTIMIZER}.weight_decay {ACTOR}.optim.weight_decay", "weight_decay", 0.01),
    Derive(f"{WARM_UP} {SCHEDULE} {OPTIMIZER}.min_lr_ratio", "`--warmup-steps`, `--decay`, `--min-lr-factor`"),
    Demand("*.lr_warmup_steps_ratio", (0,), "the warm-up is a number of steps"),
    Carry(f"trainer.grad_clip {ACTOR}.grad_clip", "max_grad_norm", 1.0),
    Carry(f"{ENGINE}.seed", "seed", 42),
    # ---- CHORD ----
    Carry(f"{EXPERTS}.path", "expert_dataset"),
    Carry(f"{EXPERTS}.split", "expert_split"),
    Derive("algorithm.sample_strategy_args.expert_data_ratio", "`--expert-ratio`, for the same number of rows"),
    Carry(f"{LOSS}.mu_warmup_steps", "mu_warmup_steps", 0),
    Carry(f"{LOSS}.mu_decay_steps", "mu_decay_steps", 0),
    Derive(f"{LOSS}.mu_peak {LOSS}.mu_valley {LOSS}.enable_phi_function", "`--mu-peak`, `--mu-valley`, `--phi`"),
    Carry(f"{LOSS}.sft_loss_agg_mode", "expert_aggregation"),
    Drop(f"{LOSS}.*batch_size* {LOSS}.ngpus_trainer", "it follows from the batch and the expert ratio"),
    Drop(f"{EXPERTS}.total_epochs", "expert rows repeat for as long as the run lasts"),
    # ---- BOTS ----
    Derive(f"{SELECTOR}.selector_type", "`--selector`"),
    Carry(f"{SELECTOR}.feature_keys", "feature_keys"),
    Carry(f"{SELECTOR}.kwargs.m", "evidence"),
    Carry(f"{SELECTOR}.kwargs.lamb", "forgetting"),
    Carry(f"{SELECTOR}.kwargs.rho", "rho"),
    Carry(f"{SELECTOR}.kwargs.adaptive_rho", "adaptive_rho"),
    Carry(f"{SELECTOR}.kwargs.target_reward", "target_rate"),
    Carry(f"{SELECTOR}.kwargs.tau", "tau"),
    Carry(f"{SELECTOR}.kwargs.do_sample", "thompson"),
    Demand("data_processor.*.operators.*.name", ("pass_rate_calculator",), "only that operator is built in"),
    # ---- REC, replay and the judge ----
    Carry(f"{LOSS}.clip_mode", "clip_mode", "none"),
    Carry(f"{LOSS}.epsilon_low_prime", "ring_low"),
    Carry(f"{LOSS}.epsilon_high_prime", "ring_high"),
    Carry(f"{LOSS}.weight", "weight", names=REC_WEIGHTS),
    Carry(f"{LOSS}.temp", "weight_temperature"),
    Carry(f"{LOSS}.regularizer", "regularizer"),
    Carry(f"{LOSS}.regularizer_coef", "regularizer_coef"),
    Carry(f"{REPLAY}.enable", "replay", False, harmless=False),
    Derive(f"{REPLAY}.priority_fn", "the script's `priority`, with no noise or limit for `linear_decay`"),
    Carry(f"{REPLAY}.priority_fn_args.decay", "replay_decay"),
    Carry(f"{REPLAY}.priority_fn_args.use_count_limit", "replay_use_limit"),
    Carry(f"{REPLAY}.priority_fn_args.sigma", "replay_noise"),
    Carry(f"{JUDGE}.model_path", "judge_model"),
    Carry(f"{JUDGE}.tensor_parallel_size", "judge_tensor_parallel_size"),
    Carry(f"{JUDGE}.max_model_len", "judge_max_model_len"),
    Carry(f"{JUDGE}.max_response_tokens", "judge_max_tokens"),
    Drop("explorer.auxiliary_models.*", "there is one judge, which never thinks and sees short answers"),
    # ---- Engines and ranks ----
    Derive("cluster.node_num cluster.gpu_per_node", "the nodes, and each one's ranks: the GPUs that vLLM leaves"),
    Derive(f"{ENGINE}.engine_num", "`--num-engines`, or `--rollout colocate` if the trainer would have no GPU"),
    Carry(f"{ENGINE}.tensor_parallel_size", "tensor_parallel_size"),
    Carry(f"{ENGINE}.enable_prefix_caching", "prefix_caching"),
    Carry(f"{ENGINE}.enforce_eager", "enforce_eager"),
    Carry(f"{ENGINE}.dtype", "engine_dtype"),
    Derive(f"{ENGINE}.gpu_memory_utilization", "`--engine-memory-share` of a server"),
    Carry("synchronizer.sync_interval", "sync_interval"),
    Carry("synchronizer.sync_timeout", "sync_timeout", 3600),
    Carry("explorer.max_timeout", "rollout_timeout", 1800),
    Derive("synchronizer.sync_style", "`--free-running`, with a `--max-staleness` of two sync intervals"),
    Carry("synchronizer.sync_offset", "overlap", names={0: False, 1: True}),
    Derive(PASS_TOKENS, "`--microbatch-tokens`"),
    Carry(SEQUENCE_PARALLEL, "sequence_parallel_size"),
    Drop("*.use_dynamic_bsz *.use_remove_padding *.ref.*", "micro-batches are always packed, and sized in tokens"),
    Drop("synchronizer.sync_method *.logprobs", "weights go over NCCL, and log-probs are always kept"),
    Drop("explorer.runner_* explorer.max_repeat_times_per_runner", "a step's episodes all run at once"),
    Derive(
        f"{ENGINE}.tool_call_parser {ENGINE}.reasoning_parser",
        "`--tool-call-parser`, `--reasoning-parser`, for a workflow of your own. The shipped ones need none",
    ),
    Drop(f"{ENGINE}.enable_*", "an agent always gets an OpenAI endpoint, which keeps the token ids"),
    Drop("*.storage_type *.schema_type *.format.* *.experience_buffer.path", "formats are recognised as they are read"),
    Drop("*.name *.enable_progress_bar trainer.trainer_type", "it changes nothing that is trained"),
    Drop(f"continue_from_checkpoint {ACTOR}.checkpoint.*", "--resume restores everything"),
    Demand(f"algorithm.* data_processor.* {SELECTOR}.* {ACTOR}.*", (), "no recipe has this part of the method"),
]


def translate(source: Translation) -> None:
    _choose_recipe(source)
    _sizes(source)
    _data(source)
    _optimisation(source)
    _output_and_sync(source)
    _placement(source)
    source.apply(RULES)
    for flag in source.preset.keys() & {"save_interval", "mu_warmup_steps", "mu_decay_steps"}:
        source.put(flag, _our_steps(source, source.preset[flag]))


def _choose_recipe(source: Translation) -> None:
    algorithm = source.get("algorithm.algorithm_type", "ppo", str)
    known = ("grpo", "multi_step_grpo", "mix_chord")
    require(algorithm in known, f"algorithm.algorithm_type is {algorithm}, and the recipes have {', '.join(known)}")
    loss = source.get("algorithm.policy_loss_fn", "mix_chord" if algorithm == "mix_chord" else "ppo", str)
    require(loss in ("ppo", "rec", "mix_chord"), f"algorithm.policy_loss_fn is {loss}, which no recipe has")
    workflow = source.get(WORKFLOW, "", str)
    selector = source.get(f"{SELECTOR}.selector_type", "random", str)
    is_maths = workflow in MATHS_WORKFLOWS
    question, answer = (source.get(f"{TASKS}.format.{key}", kind=str) for key in ("prompt_key", "response_key"))
    odd_question = question not in (None, *COLUMNS_FOUND_BY_NAME[0])
    odd_answer = answer not in (None, *COLUMNS_FOUND_BY_NAME[1])

    if loss == "rec" or "email" in workflow:
        _email(source, loss)
    elif loss == "mix_chord" or "toolcall" in workflow:
        _chord(source, loss)
    elif selector not in IN_ANY_ORDER or (is_maths and (odd_question or odd_answer)):
        _bots(source, selector)
    else:
        source.choose("grpo_multistep")
    if selector not in IN_ANY_ORDER and source.recipe != "bots_selector":
        source.refuse(f"{SELECTOR}.selector_type", f"is {selector}, but {source.recipe}.py selects no problems")

    if is_maths or source.recipe == "bots_selector":
        source.put("question_column", question if odd_question else None)
        source.put("answer_column", answer if odd_answer else None)
    if not is_maths and "question_column" not in source.preset and "answer_column" not in source.preset:
        source.left_out |= dict.fromkeys(source.matching(f"{TASKS}.format.*_key"), "the task reads its own columns")
    _choose_task(source, workflow)


def _choose_task(source: Translation, workflow: str) -> None:
    """A config that names no workflow gets the recipe's own task, if the recipe is not plain GRPO."""
    if source.recipe == "email_agent" and (not workflow or "email" in workflow):
        source.notes.append("add --mailbox, which the source takes from outside its config")
    elif source.recipe == "mix_chord" and (not workflow or "toolcall" in workflow):
        source.put("require_think", True)
    elif source.recipe == "bots_selector" and not workflow:
        source.put("max_turns", 2)  # the default task asks again for a box that is missing, and once is enough
    elif source.recipe == "bots_selector" and workflow in MATHS_WORKFLOWS:
        source.put("max_turns", 1)
    elif workflow in MATHS_WORKFLOWS:
        source.put("task", "boxed_maths")
    else:
        source.put("task", "my_task.py")
        source.notes.append("write the workflow as my_task.py, which docs/own_task.md explains")
        for parser in ("tool_call_parser", "reasoning_parser"):
            source.put(parser, source.get(f"{ENGINE}.{parser}"))


def _email(source: Translation, loss: str) -> None:
    source.choose("email_agent")
    if loss != "rec":
        source.refuse("algorithm.policy_loss_fn", f"is {loss}, but email_agent.py has the REC loss")
    source.put("warm_start_steps", 0)
    priority = source.get(f"{REPLAY}.priority_fn", "linear_decay")
    if priority == "linear_decay":
        source.put("replay_noise", 0)
        source.put("replay_use_limit", 0)
    elif priority != "decay_limit_randomization":
        source.refuse(f"{REPLAY}.priority_fn", "write it as `priority` in email_agent.py")


def _chord(source: Translation, loss: str) -> None:
    """With mu at 0 this is GRPO."""
    source.choose("mix_chord")
    has_experts = loss == "mix_chord"
    source.put("mu_peak", source.get(f"{LOSS}.mu_peak", 0.1) if has_experts else 0)
    source.put("mu_valley", source.get(f"{LOSS}.mu_valley", 0.1) if has_experts else 0)
    source.put("phi", has_experts and source.get(f"{LOSS}.enable_phi_function", True))
    source.put("expert_ratio", source.get("*.expert_data_ratio", 0.5, Share) if has_experts else 0)
    source.put("expert_share", None if has_experts else 0)


def _bots(source: Translation, selector: str) -> None:
    source.choose("bots_selector")
    names = {"difficulty_based": "bots", "offline_easy2hard": "easy-to-hard"} | dict.fromkeys(IN_ANY_ORDER, "random")
    if selector not in names:
        source.refuse(f"{SELECTOR}.selector_type", f"is {selector}, which bots_selector.py lacks")
    source.put("selector", names.get(selector))
    if selector == "difficulty_based":  # the source's defaults
        source.put("target_rate", 1.0)
        source.put("tau", 1.0)
        source.put("thompson", False)


def _sizes(source: Translation) -> None:
    algorithm = source.get("algorithm.algorithm_type")
    tasks = source.count("buffer.batch_size", 1)
    group = source.count("algorithm.repeat_times")
    require(group, "set algorithm.repeat_times: the source may take 1, and not its algorithm's default")
    trained = source.count("buffer.train_batch_size", tasks * group)
    if source.recipe == "email_agent":
        source.put("groups_per_update", math.ceil(trained / (group * TURNS_AN_EPISODE)))
    elif ratio := source.preset.get("expert_ratio"):
        experts = math.ceil(Fraction(str(ratio)) * trained)
        groups_an_update, rest = divmod(trained - experts, group)
        if rest or not groups_an_update:
            source.refuse("buffer.train_batch_size", "what the expert rows leave of it must be whole groups")
        elif tasks > groups_an_update and tasks % groups_an_update == 0:
            source.put("minibatches", tasks // groups_an_update)
        else:
            tasks = groups_an_update
        source.put("expert_ratio", math.floor(1e6 * experts / trained) / 1e6)  # the recipe rounds the rows up
    elif trained != tasks * group and algorithm == "multi_step_grpo":
        source.left_out["buffer.train_batch_size"] = "a step trains on all turns of its episodes"
    elif trained % group or tasks * group % trained:
        source.refuse("buffer.train_batch_size", "must split batch_size x repeat_times into equal sets of whole groups")
    elif trained < tasks * group:
        source.put("minibatches", tasks * group // trained)
    epochs = source.count(f"{ACTOR}.ppo_epochs", 1)
    if epochs > 1 and source.recipe == "email_agent":
        source.refuse(f"{ACTOR}.ppo_epochs", "each update of email_agent.py draws its groups anew")
    elif epochs > 1:
        source.put("updates_per_batch", epochs)
    source.put("tasks_per_step", tasks or None)
    source.put("group_size", group)

    length = source.count("model.max_model_len")
    if not length:
        parts = [source.count(f"model.max_{part}_tokens") for part in ("prompt", "response")]
        require(all(parts), "set model.max_model_len, which the source would take from the model")
        length = sum(parts)
    source.put("max_model_len", length)
    if not source.matching("model.max_response_tokens"):
        source.put("max_response_tokens", length - source.count("model.max_prompt_tokens", length // 2))
    two_sequences = math.ceil(2 * length / source.count(SEQUENCE_PARALLEL, 1))
    source.put("microbatch_tokens", source.count(PASS_TOKENS, two_sequences))
    source.put("gradient_checkpointing", True)


def _our_steps(source: Translation, trainer_steps: int) -> int:
    """The source's trainer counts each mini-batch as a step."""
    return math.ceil(trainer_steps / source.preset.get("minibatches", 1))


def _data(source: Translation) -> None:
    if steps := source.count("buffer.total_steps"):
        source.put("total_steps", steps)
    else:
        source.put("epochs", source.get("buffer.total_epochs", 1))
    if updates := source.count("trainer.total_steps"):
        updates_a_step = importlib.import_module(source.recipe).Args.updates_per_batch
        source.put("total_steps", min(_our_steps(source, math.ceil(updates / updates_a_step)), steps or math.inf))
    if not source.matching(f"{TASKS}.path"):
        source.notes.append("add --dataset, which the source does not name")

    paths = source.matching(f"{EVALS}.*.path")
    if not paths:
        source.notes.append(
            "the source evaluates nothing, and this run holds out a tenth; --eval-share 0 trains on all"
        )
        return
    source.put("eval_size", 0)
    source.put("eval_split", source.get(f"{EVALS}.0.split", "train"))
    source.put("eval_subset", source.get(f"{EVALS}.0.subset_name", ""))
    if source.recipe == "bots_selector" or len(paths) > 1:
        sets = []
        for number, key in enumerate(paths):
            name = source.get(key.removesuffix("path") + "name", f"set{number}")
            sets.append(re.sub(r"[^\w.-]", "_", str(name)) + f"={source.get(key)}")
        source.put("eval_sets", sets)
    else:
        source.put("eval_dataset", source.get(paths[0]))


def _optimisation(source: Translation) -> None:
    estimator = source.get("algorithm.kl_loss_fn", "k2")
    coefficient = 0 if estimator == "none" else source.get("algorithm.kl_loss_fn_args.kl_coef", 0.001, float)
    if coefficient and "kl_coef" in source.flags:
        source.put("kl_coef", coefficient)
        source.put("kl_estimator", estimator, "algorithm.kl_loss_fn")
    elif coefficient:
        source.refuse("algorithm.kl_loss_fn_args.kl_coef", f"is {coefficient}, but {source.recipe}.py has no KL term")

    # Given arguments replace the loss's defaults, and it gets the algorithm's mode only where they name one.
    loss_misses_the_mode = source.matching(f"{LOSS}.*") and not source.matching(f"{LOSS}.loss_agg_mode")
    if loss_misses_the_mode and source.get("algorithm.loss_agg_mode", "token-mean") != "token-mean":
        source.refuse(
            "algorithm.loss_agg_mode", "does not reach the source's policy loss: repeat it in that one's args"
        )

    source.put("warmup_steps", _our_steps(source, max(source.get(WARM_UP, 0, int), 0)))
    schedule = source.get(SCHEDULE, "constant")
    if schedule != "constant":
        source.put("decay", schedule, SCHEDULE.split()[0])
        source.put("min_lr_factor", source.get(f"{OPTIMIZER}.min_lr_ratio", 0.01))

    if source.matching("model.lora_configs.0.*"):
        source.put("lora_rank", source.count("model.lora_configs.0.lora_rank", 32))
        source.put("lora_alpha", source.get("model.lora_configs.0.lora_alpha", 32))
        targets: Any = source.get("model.lora_configs.0.target_modules", "all-linear")
        if targets != "all-linear":
            source.put("lora_targets", targets.split(",") if isinstance(targets, str) else targets)
    thinks = source.get(f"{ENGINE}.enable_thinking model.enable_thinking", kind=bool)
    if thinks is not None:
        source.put("chat_template_kwargs", [f"enable_thinking={str(thinks).lower()}"])


def _output_and_sync(source: Translation) -> None:
    root = source.get("checkpoint_root_dir", "checkpoints", str)
    names = [str(source.get(key, default)) for key, default in (("project", "Trinity-RFT"), ("name", "rft"))]
    source.put("output_dir", str(PurePosixPath(root, *names)))
    if not source.get("trainer.save_interval", 0, int):  # the source then saves only at the end
        source.values.pop("trainer.save_interval", None)
        source.put("save_interval", 1_000_000)

    style = source.get("synchronizer.sync_style", "fixed")
    if style in ("dynamic_by_explorer", "explorer_driven"):
        source.put("free_running", True)
        source.put("max_staleness", 2 * source.count("synchronizer.sync_interval", 1))
    elif style != "fixed":
        source.refuse("synchronizer.sync_style", f"is {style}, but the trainer syncs at fixed steps")


def _placement(source: Translation) -> None:
    """The servers and the judge start on the first node, and every node runs equally many ranks."""
    source.nodes = source.count("cluster.node_num", 1)
    gpus = source.count("cluster.gpu_per_node", 1 if source.values.get("mode") == "colocate" else 8)
    if not source.matching("cluster.gpu_per_node"):
        source.notes.append(f"the command takes cluster.gpu_per_node to be {gpus}")
    has_judge = source.recipe == "email_agent" and source.matching(f"{JUDGE}.model_path")
    if has_judge:
        gpus -= source.count(f"{JUDGE}.tensor_parallel_size", 1)
    engines = source.count(f"{ENGINE}.engine_num", 1)
    server_gpus = engines * source.count(f"{ENGINE}.tensor_parallel_size", 1)
    if server_gpus < gpus:
        gpus -= server_gpus
        source.put("rollout", "server")
        source.put("num_engines", engines)
        source.put("engine_memory_share", source.get(f"{ENGINE}.gpu_memory_utilization"))
    else:
        source.put("rollout", "colocate")
        source.notes.append("servers would leave the trainer no GPU of the first node, so each rank runs an engine")
    source.ranks = source.nodes * gpus
    if source.nodes > 1:
        source.notes.append(f"each node runs {gpus} ranks; docs/scaling.md shows servers on nodes of their own")

    plays_on_other_nodes = source.nodes > 1 and source.preset["rollout"] == "colocate"
    if has_judge and (gpus < 1 or plays_on_other_nodes):
        source.refuse(f"{JUDGE}.model_path", "has no GPUs beside the ranks that ask it: drop it, and add --judge-url")
    elif source.ranks % source.count(SEQUENCE_PARALLEL, 1) and "sequence_parallel_size" in source.flags:
        source.refuse(SEQUENCE_PARALLEL, f"must divide the number of ranks, {source.ranks}")
