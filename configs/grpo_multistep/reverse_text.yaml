# prime-rl's reverse-text example, on one GPU. Not yet run. docs/presets.md has its result.
model: ${oc.env:MODEL,PrimeIntellect/Qwen3-0.6B-Reverse-Text-SFT}
task: reverse_text
dataset: PrimeIntellect/Reverse-Text-RL
output_dir: runs/grpo_reverse_text

total_steps: 20
tasks_per_step: 8
group_size: 16
temperature: 1.0
max_turns: 1
max_response_tokens: 128
max_model_len: 2048
learning_rate: 3.0e-6
adam_betas: [0.9, 0.999]
eval_size: 60
eval_interval: 15
