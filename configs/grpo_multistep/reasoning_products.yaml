# The 135M model learns reasoning-gym's `products` with a calculator, on a CPU.
task: reasoning
task_args: [name=products, calculator=true, min_digits=3, max_digits=3]
total_steps: 8
tasks_per_step: 4
group_size: 8
temperature: 1.0
max_turns: 2
max_response_tokens: 44
max_model_len: 1024
learning_rate: 2.0e-5
adam_betas: [0.9, 0.999]
microbatch_tokens: 1024
eval_size: 60
eval_interval: 100
save_interval: 0
