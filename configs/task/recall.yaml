# @package _global_
trainer:
  max_steps: 8000
  target_accuracy: 0.99
