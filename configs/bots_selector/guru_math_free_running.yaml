# guru_math.yaml with a sampler that runs free, as in the published configuration. Not yet run on a GPU.
# Its data is one file of LLM360/guru-RL-92k, which `cleanrft fetch` downloads: see docs/presets.md.
# accelerate launch --config_file configs/accelerate/gpus.yaml --num_processes 4 bots_selector.py --config <this file>
model: ${oc.env:MODEL,Qwen/Qwen3-0.6B}
dataset: data/train/math__combined_54.4k.parquet
feature_keys: [qwen2.5_7b_pass_rate, qwen3_30b_pass_rate]
eval_sets: [aime24=HuggingFaceH4/aime_2024]
eval_split: train
eval_size: 0
eval_samples: 8
output_dir: runs/bots_guru_math_free_running
logger: [tensorboard]

evidence: 8
forgetting: 0.1
rho: 0.1
target_rate: 0.8
tau: 0
thompson: true

epochs: 1
tasks_per_step: 16
group_size: 8
temperature: 1.0
max_turns: 2
max_response_tokens: 16384
max_model_len: 24576
learning_rate: 1.0e-6

rollout: server
num_engines: 4
free_running: true
max_staleness: 8
sync_interval: 4
sync_timeout: 7200
microbatch_tokens: 49152
logit_chunk_tokens: 2048
gradient_checkpointing: true
eval_interval: 20
save_interval: 100
