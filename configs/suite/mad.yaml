# MAD's six tasks (Poli et al., arXiv 2403.17844) at its baseline sizes, with one mean score for each mixer.
budget: converge
mean: true
mixers:
  orchid:
  hyena:
  gla:
  gated_deltanet:
  mamba:
  attention:
tasks:
  recall: {task.vocab: 18, task.queries: 16, task.train_examples: 12800}  # 8 keys, 8 values and two special tokens
  fuzzy_recall: {task.train_examples: 12800}
  noisy_recall: {task.train_examples: 12800}
  selective_copy: {task.train_examples: 12800}
  compression: {task.train_examples: 12800}
  memorization:
settings: {model.parameters: 120000, trainer.max_steps: 12000}
notes: MAD also averages over harder forms of each task, and trains other models, so its published scores are not comparable with these.
