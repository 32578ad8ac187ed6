# @package _global_
# In the style of Orchid-BERT and M2-BERT, for task=mlm. Theirs have model.dim=768 model.depth=12.
model:
  mlp: gated_block_diagonal
  mlp_ratio: 4.0
mixer:
  residual: true  # for the mixers that have the option
