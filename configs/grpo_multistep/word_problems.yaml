# The 135M model learns word problems of up to three calculator calls, on a CPU. As it improves its samples grow alike,
# and higher rates make it collapse. The high temperature and the low momentum slow both.
task: calculator
total_steps: 40
tasks_per_step: 8
group_size: 4
temperature: 1.25
max_turns: 4
max_response_tokens: 28
max_model_len: 1024
learning_rate: 2.5e-5
adam_betas: [0.5, 0.999]
eval_size: 60
eval_interval: 15
