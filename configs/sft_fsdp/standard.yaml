# A model of 1 to 8B, with a GPU's batch and memory settings. Not yet run on a GPU.
# accelerate launch sft_fsdp.py --config <this file> --dataset chats.jsonl
model: ${oc.env:MODEL,Qwen/Qwen2.5-1.5B-Instruct}

epochs: 2
batch_size: 128

warmup_steps: 20
min_lr_factor: 0.1
weight_decay: 0.0

microbatch_tokens: 16384
logit_chunk_tokens: 2048
gradient_checkpointing: true
eval_size: 500
eval_interval: 100
save_interval: 100
