# Two copies of the 135M model play on generated graphs, on a CPU.
hardness_samples: 4

warm_start_steps: 40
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
