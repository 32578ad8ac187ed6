"""`zoo convert`: replacing the attention of a pretrained model with a mixer that is trained to do the same."""
