# Who learns parity at length 32, and who keeps it at 256?
budget: fixed
mixers:
  gated_deltanet, negative eigenvalues: {mixer: gated_deltanet, mixer.allow_neg_eigval: true}
  gated_deltanet:
  gla:
  mamba:
  mamba3: {mixer.state_size: 16}
  attention:
  hyena: {mixer.filter_width: 16}
tasks:
  parity: {task.validation_examples: 250, task.test_examples: 500}
settings: {model.dim: 32, model.parameters: 26000, trainer.max_steps: 600, trainer.warmup_steps: 30, trainer.eval_every: 60}
targets: {parity: 0.99}
lengths: {parity: [256]}
lrs: [3.0e-3, 1.0e-2, 3.0e-2]
notes: A score is the mean over all positions. At length 256, a model that is right on the first 32 and then guesses scores 56%.
