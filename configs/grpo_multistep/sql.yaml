# Text to SQL for a 350M model, through its own tool calls, on a CPU.
task: sql
model: ibm-granite/granite-4.0-350m
lora_rank: 16
learning_rate: 1.0e-4
total_steps: 12
tasks_per_step: 6
group_size: 4
max_turns: 2
max_response_tokens: 72
max_model_len: 1024
microbatch_tokens: 1024
eval_size: 60
eval_interval: 100
save_interval: 0
