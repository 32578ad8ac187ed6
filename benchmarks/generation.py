"""Tokens a second from four Mamba layers: `zoo generate` and our model in transformers, beside transformers' own."""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import MambaConfig, MambaForCausalLM

import zoo
from benchmarks.common import machine, set_allocator
from benchmarks.speed import write
from zoo.analysis.generate import Options, chooser, generate_tokens
from zoo.hf import ZooConfig, ZooForCausalLM
from zoo.runs.model import count_parameters
from zoo.utils.profiling import median_ms

WIDTH, DEPTH, VOCAB, PROMPT, TOKENS = 256, 4, 256, 16, 200
LENGTH = 256  # trained on, which the tokens stay within


def trained_run(folder: Path) -> Path:
    """Train for one step a model like transformers' Mamba, which has no MLPs."""
    (folder / "text.txt").write_text("To be, or not to be, that is the question.\n" * 5000)
    model, trainer = {"dim": WIDTH, "depth": DEPTH, "mlp": "none"}, {"max_steps": 1, "batch_size": 1, "quiet": True}
    task = {"name": "lm", "path": str(folder / "text.txt"), "length": LENGTH}
    return zoo.train(mixer="mamba", task=task, model=model, trainer=trainer, out=folder / "run").path


def compare(run: Path, batch: int) -> dict[str, object]:
    sizes = {
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "num_hidden_layers": DEPTH,
        "eos_token_id": None,
        "pad_token_id": 0,
    }
    ours, prompts = zoo.load(run), torch.randint(1, VOCAB, (batch, PROMPT))
    inside = ZooForCausalLM(
        ZooConfig(mixer="mamba", causal=True, seq_len=LENGTH, block={"mlp": "none"}, **sizes)
    ).eval()
    peer = MambaForCausalLM(MambaConfig(**sizes, tie_word_embeddings=False)).eval()
    choose, greedy = chooser(Options(prompt="", temperature=0)), {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
    works = {
        "zoo generate": lambda: list(generate_tokens(ours, prompts, TOKENS, choose)),
        "zoo.hf": lambda: inside.generate(prompts, **greedy),
        "transformers": lambda: peer.generate(prompts, **greedy),
    }
    rates = {name: round(1000 * batch * TOKENS / ms) for name, ms in median_ms(works, rounds=7, warm_up=1).items()}
    print(f"batch {batch:2}: tokens a second: {rates}")
    parameters = {"zoo": count_parameters(ours), "transformers": count_parameters(peer)}
    return {"batch": batch, "tokens_a_second": rates, "parameters": parameters}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    out = parser.parse_args().out
    set_allocator(is_plain=False)
    with tempfile.TemporaryDirectory() as folder:
        run = trained_run(Path(folder))
        rows = [compare(run, batch) for batch in (1, 32)]
    if out:
        write(out, {"format": 1, "width": WIDTH, **machine("transformers"), "rows": rows})


if __name__ == "__main__":
    main()
