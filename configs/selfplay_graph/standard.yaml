# A model of 1 to 8B, with a GPU's batch and memory settings. Not yet run on a GPU.
# accelerate launch selfplay_graph.py --config <this file> --graph triples.csv
model: ${oc.env:MODEL,Qwen/Qwen2.5-1.5B-Instruct}

tasks_per_step: 32

microbatch_tokens: 16384
logit_chunk_tokens: 2048
gradient_checkpointing: true
eval_interval: 20
save_interval: 20
