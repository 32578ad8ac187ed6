# Converged runs, at sizes for two cores. For local data: cifar10.path=DIR speech.path=DIR
# ncrna needs the files of Fiannaca et al. (2017): ncrna.path=FILE ncrna.test_path=FILE
budget: converge
mixers:  # their options bring the parameter counts together
  orchid: {mixer.filter_width: 44}
  orchid, no conditioning: {mixer: orchid, mixer.filter_width: 44, mixer.conditioning: none}
  hyena: {mixer.filter_width: 32}
  m2: {mixer.filter_width: 20}
  gla: {mixer.state_size: 22, mixer.bigram_conv: true}
  gated_deltanet: {mixer.state_size: 24, mixer.bigram_conv: true}
  mamba:
  attention:
  hyena+attention: {mixer: [hyena, attention], mixer.filter_width: 32}
  mamba2: {mixer.state_size: 32}
  mamba3: {mixer.state_size: 32}
  retnet: {mixer.state_size: 28}
  performer:
  s4d: {mixer.state_size: 128}
  liquid_s4:
  ckconv: {mixer.filter_width: 76}
  identity:
tasks:
  recall: &recall {task: recall, task.vocab: 30, task.queries: 16, task.validation_examples: 250, task.test_examples: 1000,
    trainer.batch_size: 16, trainer.eval_every: 100, trainer.max_steps: 6000}
  recall-40: {<<: *recall, task.vocab: 40, trainer.max_steps: 96000}
  mqar: {task.length: 32, task.validation_examples: 500, trainer.eval_every: 125, trainer.max_steps: 24000}
  # One pixel a token, and no learned positions: without mixing, a model sees only a histogram of colours.
  cifar10: {task.size: 8, task.patch: 1, task.positions: false, task.crop: true, task.flip: false, task.shift: 0,
    model.dim: 32, trainer.batch_size: 32, trainer.eval_examples: 2500, trainer.eval_every: 250, trainer.max_steps: 15000}
  # Three bands a token: the word lies in how they change.
  speech: {task.bands: 3, task.crop: true, task.shift: 1600, model.dim: 32, trainer.batch_size: 16,
    trainer.eval_every: 125, trainer.max_steps: 84000}
  # Without n-gram embeddings, which would do the mixer's work.
  ncrna: {task: classify, task.path: "???", task.test_path: "???", task.ngrams: [], model.dim: 32, trainer.batch_size: 16,
    trainer.eval_every: 150, trainer.max_steps: 24000}
settings: {trainer.patience: 6}
skip:
  recall-40: &others [mamba2, mamba3, retnet, performer, s4d, liquid_s4, ckconv]
  cifar10: *others
  speech: *others
  ncrna: *others
targets: {recall: 0.95, recall-40: 0.95, mqar: 0.95, cifar10: 0.45, speech: 0.75, ncrna: 0.7}
lengths:
  recall: [512, 2048, 8192, 32768]
lrs: [3.0e-3, 6.0e-3, 1.2e-2]
