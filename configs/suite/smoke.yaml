# Every step of a suite, offline and in under two minutes.
mixers:  # their options bring the parameter counts together
  orchid: {mixer.filter_width: 16}
  hyena: {mixer.filter_width: 16}
  m2: {mixer.filter_width: 8}
  gla:
  mamba: {mixer.state_size: 8}
  attention:
  identity:
tasks:
  recall: {task.vocab: 10, task.length: 16, task.validation_examples: 256, task.test_examples: 256}
settings: {model.dim: 16, trainer.max_steps: 60, trainer.eval_every: 10}
seeds: [0, 1]
lrs: [6.0e-3, 1.8e-2]
notes: This suite only shows that everything runs. Its models and budget are too small to compare mixers.
