# Eight GPUs as four trainer ranks and four vLLM servers that sample one step ahead. Not yet run on a GPU.
# accelerate launch --config_file configs/accelerate/gpus.yaml --num_processes 4 grpo_multistep.py --config <this file>
model: ${oc.env:MODEL,Qwen/Qwen3-4B}
task: calculator
dataset: openai/gsm8k
eval_dataset: openai/gsm8k
dataset_subset: main
eval_size: 0
output_dir: runs/grpo_gsm8k_servers

rollout: server
num_engines: 4
overlap: true

epochs: 1
tasks_per_step: 96
group_size: 8
temperature: 1.0
max_turns: 12
max_response_tokens: 8192
max_model_len: 28672
mask_truncated: true

learning_rate: 1.0e-6
adam_betas: [0.9, 0.999]
microbatch_tokens: 28672
logit_chunk_tokens: 2048
gradient_checkpointing: true
eval_interval: 20
save_interval: 20
