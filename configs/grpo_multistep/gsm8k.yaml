# GSM8K with a calculator, on one or more 80 GB GPUs with vLLM in each rank. Not yet run on a GPU.
model: ${oc.env:MODEL,Qwen/Qwen2.5-1.5B-Instruct}
task: calculator
dataset: openai/gsm8k
eval_dataset: openai/gsm8k
dataset_subset: main
eval_size: 0
output_dir: runs/grpo_gsm8k

epochs: 1
tasks_per_step: 96
group_size: 8
temperature: 1.0
max_turns: 12
max_response_tokens: 256
max_model_len: 4096

learning_rate: 1.0e-6
adam_betas: [0.9, 0.999]
kl_coef: 0.001
microbatch_tokens: 16384
logit_chunk_tokens: 2048
gradient_checkpointing: true
eval_interval: 20
save_interval: 20
