# A model of 1 to 8B, with a GPU's batch and memory settings. Not yet run on a GPU.
# accelerate launch bots_selector.py --config <this file> --dataset problems.jsonl --feature-keys weak strong
model: ${oc.env:MODEL,Qwen/Qwen2.5-1.5B-Instruct}

tasks_per_step: 64
max_turns: 2
max_response_tokens: 3072

clip_high: 0.28  # as in DAPO

microbatch_tokens: 16384
logit_chunk_tokens: 2048
gradient_checkpointing: true
eval_interval: 20
save_interval: 20
