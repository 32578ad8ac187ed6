"""What is done with a trained run: audit, truncate, distill and generate."""
