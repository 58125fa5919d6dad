"""The benchmark's chart: a roofline and, where a peer ran, the race with it."""

from typing import Any

import numpy as np

_OURS, _PEERS = "#1f6feb", ("#c3cad2", "#7d8793", "#444c56", "#b08d57", "#6e9c6b")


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
    times = [{"sim-npu": row["seconds"], **row["peer_seconds"]} for row in rows]
    names = list(dict.fromkeys(name for each in times for name in each))
    height = 0.8 / len(names)
    for index, name in enumerate(names):
        rates = [r["flops"] / t.get(name, np.inf) / 1e9 for r, t in zip(rows, times, strict=True)]
        color = _PEERS[(index - 1) % len(_PEERS)] if index else _OURS
        axes.barh(np.arange(len(rows)) + index * height, rates, height, color=color, label=name)
    axes.set_yticks(np.arange(len(rows)) + 0.4 - height / 2, [row["name"] for row in rows])
    axes.invert_yaxis()
    axes.set(xlabel="GFLOP/s")
    axes.legend(fontsize=7, loc="lower right", frameon=False)
