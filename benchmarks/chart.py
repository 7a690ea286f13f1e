"""Draws the README's chart from the output of compare.py. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"isoserve": "#1f6feb", "llama.cpp": "#8b949e", "vLLM": "#c4cad1"}
TITLES = {
    "solo": "One stream",
    "prefill": "Reading a prompt",
    "batch": "16 streams",
    "chat": "10 chats, one prefix",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--title", default="Tokens per second")
    options = parser.parse_args()
    medians = json.loads(options.results.read_bytes())["median"]

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.family": "sans-serif"}
    figure, panels = plt.subplots(1, len(TITLES), figsize=(10, 2), sharey=True, layout="constrained")
    for panel, (workload, title) in zip(panels, TITLES.items(), strict=True):
        # A name's variants follow a comma, and each engine shows its best.
        rates = [
            max(each.get(workload, 0) for name, each in medians.items() if name.split(",")[0] == engine)
            for engine in COLOURS
        ]
        panel.bar_label(panel.barh(list(COLOURS), rates, color=list(COLOURS.values())), fmt="%.0f", padding=3)
        panel.set(xticks=[], xlim=(0, 1.2 * max(rates)), ylim=(len(COLOURS) - 0.5, -0.5))
        panel.set_title(title, loc="left", fontsize=10)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(length=0)
    figure.suptitle(options.title, fontsize=11)
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
