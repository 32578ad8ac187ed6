# Recall against the size of the state, at equal parameters and steps. For its figure:
# zoo report leaderboards/tradeoff x=[state_bytes,total_ess] out=figure
budget: fixed
mixers:  # the block's short convolution is the only one, except in Mamba and Mamba-2
  attention: {grid: {mixer.window: [4, 12, 64]}}
  gla: {grid: {mixer.state_size: [2, 8, 32]}}
  gated_deltanet: {mixer.short_conv: 0, grid: {mixer.state_size: [2, 8, 32]}}
  la: {grid: {mixer.state_size: [2, 8, 32]}}
  mamba: {grid: {mixer.state_size: [1, 4, 16]}}
  mamba2: {grid: {mixer.state_size: [1, 4, 16]}}
  s4d: {grid: {mixer.state_size: [2, 8, 32]}}
tasks:
  mqar: {task.length: 32, task.pairs: 8, task.vocab: 64, task.validation_examples: 200, task.test_examples: 500}
settings: {model.dim: 32, model.parameters: 40000, model.short_conv: 3, trainer.max_steps: 1500, trainer.eval_every: 500}
lrs: [1.0e-2]
