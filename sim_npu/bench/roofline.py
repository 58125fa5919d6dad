"""The benchmark's chart: a roofline and, where a peer ran, the race with it."""

from typing import Any

import numpy as np

_OURS, _PEER = "#1f6feb", "#9aa4af"


def draw(figure: Any, report: dict[str, Any]) -> Any:
    """Draws what `sim-npu bench --json` prints on a matplotlib figure."""
    rows = [row for row in report["workloads"] if row["flops"]]
    rows = list({row["name"]: row for row in rows}.values())  # The last dtype speaks for both.
    raced = [row for row in rows if row["peer_seconds"]]
    panels = figure.subplots(1, 2 if raced else 1, squeeze=False)[0]
    _roofline(panels[-1], rows, report["ceilings"])
    if raced:
        _race(panels[0], raced)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"sim-npu on {report['machine']}")
    return figure


def _roofline(axes: Any, rows: list[dict[str, Any]], ceilings: dict[str, float]) -> None:
    intensity = np.geomspace(1, 10_000, 200)
    axes.loglog(intensity, np.minimum(intensity * ceilings["gbps"], ceilings["gflops"]), "k")
    for index, row in enumerate(rows):
        point = row["flops"] / row["bytes"], row["gflops"]
        axes.plot(*point, "os^D"[index // 10 % 4], label=row["name"])
    if rows:
        axes.legend(fontsize=8, ncols=2, loc="lower right", frameon=False)
    title = f"Roofline: {ceilings['gflops']:.0f} GFLOP/s, {ceilings['gbps']:.0f} GB/s"
    axes.set(xlabel="FLOPs a byte", ylabel="GFLOP/s", title=title)


def _race(axes: Any, rows: list[dict[str, Any]]) -> None:
    place = np.arange(len(rows))
    speedups = [row["peer_seconds"] / row["seconds"] for row in rows]
    ours = axes.barh(place - 0.2, [row["gflops"] for row in rows], 0.4, color=_OURS)
    theirs = [row["flops"] / row["peer_seconds"] / 1e9 for row in rows]
    peer = axes.barh(place + 0.2, theirs, 0.4, color=_PEER)
    axes.bar_label(ours, [f"{speedup:.1f}x" for speedup in speedups], padding=3)
    axes.set_yticks(place, [row["name"] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="GFLOP/s")
    labels = ["sim-npu, whole launch", "PyTorch, float32"]
    axes.legend(
        [ours, peer], labels, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False
    )
