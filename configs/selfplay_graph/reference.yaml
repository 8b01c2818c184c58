# The OSINT self-play settings, with a model for each role, on one GPU. Not yet run on a GPU.
model: ${oc.env:MODEL,Qwen/Qwen2.5-0.5B-Instruct}
output_dir: runs/selfplay_reference

rounds: 3
topology: dual
schedule: generator-answerer
subgraph: generate
seed_tasks: 16
generated_tasks: 24

world: typed
validity_weight: 0.45
hardness_weight: 0.2
diversity_weight: 0.15
consistency_weight: 0.2
hardness_samples: 4

steps_per_phase: 64
learning_rate: 3.0e-6
max_response_tokens: 192
max_agents: 3
max_breadth: 2

generator_steps_per_phase: 64
generator_learning_rate: 5.0e-6
generator_max_response_tokens: 384
generator_max_agents: 4
generator_max_breadth: 3

tasks_per_step: 2
group_size: 4
temperature: 1.0
kl_coef: 0.01
kl_estimator: k3
std_level: none
aggregation: token-mean
max_model_len: 2048
warm_start_steps: 40
warm_start_batch_size: 4
warm_start_learning_rate: 2.0e-5
eval_interval: 128
save_interval: 50
