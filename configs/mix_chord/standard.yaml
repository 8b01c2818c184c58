# A model of 1 to 8B, with a GPU's batch and memory settings. Not yet run on a GPU.
# accelerate launch mix_chord.py --config <this file> --dataset toolace.json
model: ${oc.env:MODEL,Qwen/Qwen2.5-1.5B-Instruct}

phi: true  # CHORD-phi, which has no schedule to tune
mu_peak: 0.1
mu_valley: 0.1
expert_ratio: 0.2

tasks_per_step: 64
max_model_len: 8192

microbatch_tokens: 16384
logit_chunk_tokens: 2048
gradient_checkpointing: true
eval_interval: 20
save_interval: 20
