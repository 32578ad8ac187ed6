"""Use a trained run: predict, score, explain, generate, export, audit, truncate and distill."""
