# A few steps, to see that a set-up runs.
max_steps: 10
batch_size: 8
eval_examples: 32
