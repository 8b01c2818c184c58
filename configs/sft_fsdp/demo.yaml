# The 135M model learns to turn table bookings into a fixed form, on a CPU.
total_steps: 20
max_model_len: 1024
learning_rate: 5.0e-5
eval_size: 60
