"""Build the operators of `transformers` models from the tensors that their layers compute.

attention   watches for a softmax whose result multiplies values, in any family
scans       an adapter for each function by which the library runs a recurrence
capture     runs the model, names the layers, and names those that neither has seen
"""

from ess.auditing.huggingface.capture import capture_layers, is_transformers_model

__all__ = ["capture_layers", "is_transformers_model"]
