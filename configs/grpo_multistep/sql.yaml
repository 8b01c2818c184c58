# Text to SQL for a 350M model, through its own tool calls, on a CPU.
task: sql
model: ibm-granite/granite-4.0-350m
lora_rank: 16
learning_rate: 5.0e-5
std_level: none  # dividing by the deviation would make the 0.1 for a query that runs count as much as a right answer
total_steps: 6
tasks_per_step: 8
group_size: 4
max_turns: 2
max_response_tokens: 72
max_model_len: 1024
microbatch_tokens: 1024
eval_size: 60
eval_interval: 100
save_interval: 0
