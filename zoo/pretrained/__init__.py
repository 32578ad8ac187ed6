"""Pretrained models as the start of a run. Only `backbone` and `transformer` need transformers to be imported."""
