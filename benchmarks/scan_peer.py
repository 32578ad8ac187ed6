"""The forward pass of the scans beside ONNX Runtime's `LinearAttention`, on a CPU. That op has no backward pass."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from torch import Tensor

from benchmarks.common import machine, set_allocator
from benchmarks.speed import write
from zoo.ops import chunk_gla, delta_rule
from zoo.utils.profiling import check_close, median_ms

SHAPES = [(32, 130, 4, 16), (4, 4098, 4, 16), (1, 4098, 12, 64), (1, 4098, 4, 192)]  # (B, L, heads, N = P)


def peer(rule: str, heads: int, inputs: dict[str, Tensor]) -> Callable[[], Tensor]:
    names = ["q", "k", "v", "", "g", *["beta"] * ("beta" in inputs)]  # the fourth is an initial state
    options = {"q_num_heads": heads, "kv_num_heads": heads, "scale": 1.0, "update_rule": rule}
    node = helper.make_node("LinearAttention", names, ["y", "state"], domain="com.microsoft", **options)
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in end] for end in (inputs, node.output)
    )
    operators = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph([node], "scan", *ends), opset_imports=operators, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads would slow ours
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    feed = {name: tensor.flatten(2).numpy() for name, tensor in inputs.items()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def compare(rule: str, shape: Sequence[int]) -> dict[str, object]:
    per_head = (*shape[:3], 1)
    inputs = {"q": torch.randn(shape), "k": F.normalize(torch.randn(shape), dim=-1), "v": torch.randn(shape)}
    if rule == "gated_delta":
        inputs["beta"] = torch.rand(per_head)
    inputs["g"] = -torch.rand(shape if rule == "gated" else per_head) / 8
    scan, by_head = chunk_gla if rule == "gated" else delta_rule, [tensor.transpose(1, 2) for tensor in inputs.values()]
    forwards = {
        "zoo": lambda: scan(*by_head)[0].transpose(1, 2).flatten(2),
        "onnxruntime": peer(rule, shape[2], inputs),
    }
    check_close(rule, forwards["zoo"](), forwards["onnxruntime"](), 1e-4)
    # Several calls to a turn, since torch's idle threads spin for a while into the peer's.
    turns = {name: lambda forward=forward: [forward().shape for _ in range(20)] for name, forward in forwards.items()}
    ms = {name: round(total / 20, 3) for name, total in median_ms(turns, rounds=7).items()}
    speedup = round(ms["onnxruntime"] / ms["zoo"], 2)
    print(f"{rule:12} {tuple(shape)!s:20} {ms['zoo']:7.2f} ms, {speedup} times as fast as ONNX Runtime")
    return {"rule": rule, "shape": shape, "forward_ms": ms, "speedup": speedup}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="write the results to this JSON file")
    out = parser.parse_args().out
    set_allocator(is_plain=False)
    rows = [compare(rule, shape) for rule in ("gated", "gated_delta") for shape in SHAPES]
    if out:
        write(out, {"format": 1, "dtype": "float32", **machine("numba", "onnxruntime"), "rows": rows})


if __name__ == "__main__":
    main()
