"""Plot speed against rows, for 4-bit weights with int8 inputs, beside the peers.

python benchmarks/kernels/plot.py docs/cpu_rows.svg
"""

import sys
from collections import defaultdict

import contenders as who
import matplotlib.pyplot as plt
from targets import FP32, W4A8_G32
from timing import Case, measure

ROWS = (1, 2, 3, 4, 5, 8, 12, 13, 16, 32, 64, 256, 1024)
PASSES = 3


def main(path: str) -> None:
    speeds = defaultdict(lambda: [0.0] * len(ROWS))
    for index, rows in list(enumerate(ROWS)) * PASSES:
        case = Case(rows, 4.5, who.qruntime("uint4-g64", "int8-g64"), W4A8_G32 | FP32)
        for name, result in measure(case, rounds=2)[0].items():
            speeds[name][index] = max(speeds[name][index], rows * case.n * case.k / result.seconds / 1e9)
        print(rows, {name: round(values[index]) for name, values in speeds.items()}, flush=True)

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, values in speeds.items():
        axes.plot(ROWS, values, marker=".", label=name, linewidth=2.5 if name == "qruntime" else 1.2)
    ticks = [4**power for power in range(6)]
    axes.set(xscale="log", xlabel="rows of x", ylabel="billions of multiply-adds a second", ylim=(0, None))
    axes.set(title="The w4a8 preset on a 4096 x 4096 weight", xticks=ticks, xticklabels=ticks)
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1])
