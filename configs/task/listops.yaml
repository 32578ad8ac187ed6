# @package _global_
trainer:
  max_steps: 4000
  target_accuracy: 0.99
