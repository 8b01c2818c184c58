# `make demo`: the 135M model learns to use a calculator, in minutes on two CPU cores.
task: arithmetic
total_steps: 10
tasks_per_step: 4
group_size: 8
temperature: 1.0
max_turns: 2
max_response_tokens: 20
max_model_len: 1024
learning_rate: 2.0e-5
adam_betas: [0.9, 0.999]
microbatch_tokens: 768
eval_size: 60
eval_interval: 100
save_interval: 0
