# The 135M model picks from generated sums and products, on a CPU.
total_steps: 20
max_turns: 2
max_response_tokens: 20
max_model_len: 1024
learning_rate: 2.0e-5
eval_size: 60
