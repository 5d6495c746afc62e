"""Each kernel beside its peers, against the speed that it must reach.

    python benchmarks/kernels/targets.py [CASE ...]      # no case: all of them

Needs the `bench` extra; a contender that is missing is named and left out.
Cases of up to 32 rows read their weights from memory, not from cache, as a real model does.
`error` is the relative L2 distance from the float32 matmul of the unquantized weight.
"""

import math
import sys

import contenders as who
import ggml
import torch
from timing import Case, lacks_vnni, measure

FP32 = {"torch fp32": who.torch_float(torch.float32)}
BF16 = {"torch bf16": who.torch_float(torch.bfloat16)}
FLOATS = FP32 | BF16
W4A8 = {"llama.cpp Q4_0": ggml.contender("Q4_0"), "llama.cpp Q4_K": ggml.contender("Q4_K")}
W4A8_DENSE = W4A8 | {"onnxruntime 4-bit, int8": who.onnxruntime_nbits(4, True)}
W4A8_G32 = W4A8 | {"onnxruntime 4-bit, int8": who.onnxruntime_nbits(4, True, 32)}
W4A16 = {"torch int4pack": who.torch_int4pack, "onnxruntime 4-bit, fp32": who.onnxruntime_nbits(4, False)}
W8A8 = {
    "llama.cpp Q8_0": ggml.contender("Q8_0"),
    "onnxruntime 8-bit, int8": who.onnxruntime_nbits(8, True),
    "oneDNN, 7-bit inputs": who.torch_engine("onednn"),
    "FBGEMM, 7-bit inputs": who.torch_engine("fbgemm"),
}
W8A16 = {"torch int8pack": who.torch_int8pack}
MOE = {"n": 1536, "k": 2048, "experts": 16}

CASES = {
    **{f"w4a8-m{m}": Case(m, 4.25, who.qruntime("int4-g128", "int8-g128"), W4A8_DENSE) for m in (1, 16, 256)},
    **{f"w4a8g32-m{m}": Case(m, 4.5, who.qruntime("int4-g32", "int8-g32"), W4A8_G32) for m in (1, 256)},
    **{f"preset-m{m}": Case(m, 4.5, who.qruntime("uint4-g64", "int8-g64"), W4A8_G32) for m in (1, 256)},
    **{f"w8a8-m{m}": Case(m, 8, who.qruntime("int8", "int8"), W8A8) for m in (1, 16, 256)},
    **{f"w7a8-m{m}": Case(m, 7, who.qruntime("int7", "int8"), W8A8) for m in (16, 256)},
    **{
        f"w4a16-m{m}": Case(m, 4.25, who.qruntime("int4-g128"), W4A16 | (FLOATS if m == 1 else FP32))
        for m in (1, 16, 256)
    },
    "w4a16-bf16-m256": Case(
        256, 4.25, who.qruntime("int4-g128", dtype=torch.bfloat16), {"torch int4pack": who.torch_int4pack} | BF16
    ),
    **{f"w8a16-m{m}": Case(m, 8, who.qruntime("int8"), W8A16 | (FLOATS if m == 1 else FP32)) for m in (1, 16, 256)},
    "plain-m1": Case(1, 8, who.qruntime_plain, W8A16 | FLOATS),
    "mxfp4-m1": Case(1, 4.25, who.qruntime("mxfp4", "int8-g32"), {"llama.cpp MXFP4": ggml.contender("MXFP4")}),
    "fp8-m1": Case(1, 8, who.qruntime("fp8"), FLOATS),
    **{
        f"w{b}a8-m1": Case(
            1, b + 0.5, who.qruntime(f"uint{b}-g64", "int8-g64"), {f"llama.cpp Q{b}_K": ggml.contender(f"Q{b}_K")}
        )
        for b in (2, 3, 5, 6)
    },
    **{
        f"moe-w4a8-m{m}": Case(m, 4.25, who.qruntime("int4-g128", "int8-g128"), W4A8 | FLOATS, **MOE)
        for m in (1, 32, 256)
    },
}


# Speed over the best peer that each case must reach; a one-row case also passes at 90% of read speed.
TARGETS = {
    "w4a8-m1": 1.5, "w4a8-m16": 1.9, "w4a8-m256": 2.2, "w4a8g32-m1": 1.4, "w4a8g32-m256": 2.0,
    "preset-m1": 1.4, "preset-m256": 2.5, "w8a8-m1": 1.1, "w8a8-m16": 1.0, "w8a8-m256": 1.0,
    "w7a8-m16": 1.1, "w7a8-m256": 1.1, "w4a16-m1": 1.7, "w4a16-m16": 1.5, "w4a16-m256": 0.95, "w4a16-bf16-m256": 1.0,
    "w8a16-m1": 1.5, "w8a16-m16": 1.3, "w8a16-m256": 0.95, "plain-m1": 1.5, "mxfp4-m1": 1.3, "fp8-m1": 2.0,
    "w2a8-m1": 1.3, "w3a8-m1": 1.3, "w5a8-m1": 1.3, "w6a8-m1": 1.3,
    "moe-w4a8-m1": 1.5, "moe-w4a8-m32": 4.0, "moe-w4a8-m256": 2.5,
}  # fmt: skip


def meets(label: str, ratio: float, share_of_read_speed: float) -> bool:
    target = TARGETS[label]
    if label in ("w8a8-m16", "w8a8-m256") and lacks_vnni():
        target = 0.75  # exact 8-bit sums take four instructions where the peers' 7-bit ones take three
    if label.startswith("w7a8") and not lacks_vnni():
        target = 0.9  # the format is for processors without VNNI
    return ratio >= target or (CASES[label].rows == 1 and share_of_read_speed >= 0.9)


def main() -> None:
    for label in sys.argv[1:] or CASES:
        print(label)
        results, limit = measure(CASES[label])
        best_peer = min((result.seconds for name, result in results.items() if name != "qruntime"), default=math.nan)
        for name, r in sorted(results.items(), key=lambda item: item[1].seconds):
            print(
                f"  {name:26} {r.seconds * 1e3:9.3f} ms  {best_peer / r.seconds:5.2f}x best peer  "
                f"{limit / r.seconds:4.0%} of read speed  error {r.error:.4f}",
                flush=True,
            )
        if "qruntime" in results:
            ours = results["qruntime"].seconds
            print("  target met" if meets(label, best_peer / ours, limit / ours) else "  SHORT of the target")


if __name__ == "__main__":
    main()
