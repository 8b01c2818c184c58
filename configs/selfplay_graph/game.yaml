# The demo under limits that bind, and with a finer measure of hardness.
planner_rounds: 1  # so a long chain needs depth, and two chains need breadth
generator_planner_rounds: 2
hardness_samples: 8

world: rich
validity_weight: 0.1
hardness_weight: 0.7
diversity_weight: 0.1
consistency_weight: 0.1

warm_start_batch_size: 4
warm_start_learning_rate: 1.0e-4

rounds: 2
steps_per_phase: 12
generator_steps_per_phase: 3
generated_tasks: 24
seed_tasks: 16
tasks_per_step: 4
group_size: 4
temperature: 0.7
max_response_tokens: 32
max_model_len: 1024
learning_rate: 2.0e-5
