# The 135M model learns four tools from rewards and demonstrations, on a CPU.
total_steps: 20
tasks_per_step: 4
group_size: 4
max_response_tokens: 96
max_model_len: 1024
learning_rate: 5.0e-5
eval_size: 60
