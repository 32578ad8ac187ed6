"""Replace the attention of a pretrained model with a mixer that is trained to imitate it, for `zoo convert`."""
