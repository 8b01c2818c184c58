# The RL stage of docs/stages.md: the demo's task, with a schedule, a KL term, and every checkpoint kept.
task: arithmetic
total_steps: 6
tasks_per_step: 4
group_size: 8
temperature: 1.0
max_turns: 2
max_response_tokens: 20
max_model_len: 1024
learning_rate: 1.0e-5
warmup_steps: 3
decay: cosine
adam_betas: [0.9, 0.999]
kl_coef: 0.001
microbatch_tokens: 768
eval_size: 60
eval_interval: 2
save_interval: 2
keep_checkpoints: 0
