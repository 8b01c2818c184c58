# The 135M model learns to search a generated mailbox, on a CPU. It can call no tool before the warm start.
warm_start_steps: 20
warm_start_batch_size: 4
warm_start_learning_rate: 1.0e-4

total_steps: 12
tasks_per_step: 3
group_size: 4
temperature: 0.7
max_response_tokens: 64
max_model_len: 1280
learning_rate: 2.0e-5
eval_size: 60
