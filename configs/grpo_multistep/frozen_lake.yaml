# The 135M model learns to cross 4 x 4 lakes, on a CPU.
task: frozen_lake
total_steps: 16
tasks_per_step: 4
group_size: 8
temperature: 1.0
max_turns: 8
max_response_tokens: 6
max_model_len: 1024
learning_rate: 2.0e-5
adam_betas: [0.9, 0.999]
microbatch_tokens: 1024
eval_size: 60
eval_interval: 100
save_interval: 0
