# @package _global_
# For all 16,000 samples of a clip, at a size for a CPU. It was tuned for Orchid, on the validation split.
task:
  name: speech
  stride: 1
  stem: true
  bands: 24
  shift: 1600
model:
  dim: 32
  depth: 2
trainer:
  optimizer: muon
  lr: 8.0e-3
  schedule: cosine
  average_decay: 0.98
  max_steps: 8000
  eval_every: 1000
