# Long real inputs, at equal parameters and steps. The budget is fixed, and sized for two cores.
# For local data: cifar10.path=DIR speech.path=DIR
# ecoli needs NCBI's GCF_000005845.2: ecoli.path=GENOME.fna.gz ecoli.annotation=GENOME.gff.gz
budget: fixed
mixers:  # narrower filters leave parameters for the MLPs, and two heads have 16 channels each
  orchid: {mixer.filter_width: 24}
  hyena: {mixer.filter_width: 16}
  m2: {mixer.filter_width: 12}
  gla: {mixer.heads: 2}
  mamba:
  attention: {mixer.heads: 2}
  identity:
tasks:
  # 1,024 pixels, with no learned positions
  cifar10: {task.patch: 1, task.positions: false, task.flip: true, task.shift: 0, trainer.batch_size: 16,
    trainer.eval_examples: 2000, trainer.eval_every: 800, trainer.max_steps: 4000}
  # 16,000 samples
  speech: {task.stride: 1, task.crop: true, task.shift: 1600, trainer.batch_size: 4, trainer.average_decay: 0.98,
    trainer.schedule: cosine, trainer.eval_every: 600, trainer.max_steps: 3000}
  # windows of 1,024 bases, without n-gram embeddings, which would do the mixer's work
  ecoli: {task: tag, task.path: "???", task.annotation: "???", task.features: CDS, task.ngrams: [],
    model.parameters: 33000,  # with 8,000 for the embedding of bytes
    trainer.batch_size: 4, trainer.eval_every: 1200, trainer.max_steps: 6000}
settings: {model.dim: 32, model.depth: 2, model.parameters: 25000, trainer.optimizer: muon}
skip:
  speech: [attention]
seeds: [0, 1]
lrs: [6.0e-3]
