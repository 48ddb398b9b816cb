"""Draws the first server's leads: `python docs/chart.py results.json... > docs/performance.svg`."""

import json
import sys
from collections import defaultdict
from html import escape
from pathlib import Path

LEFT, BARS, BAR, ROW, TOP = 90, 400, 17, 48, 52
COLOURS = ("#e09132", "#8a5a2b")


def leads_by_workload(results: list[dict]) -> dict[str, list[dict]]:
    """For each workload, the second server's result and then the fastest peer's."""
    peers = defaultdict(list)
    for result in results:
        if "lead_of_first" in result:
            peers[result["workload"]].append(result)
    return {name: [own[0], min(own, key=lambda peer: peer["lead_of_first"])] for name, own in peers.items()}


def draw(results: list[dict]) -> str:
    leads = leads_by_workload(results)
    unit = BARS / max(second["lead_of_first"] for second, _ in leads.values())
    height = TOP + ROW * len(leads) + 24
    first, second = escape(results[0]["server"]), escape(results[1]["server"])
    title = f"Throughput of {first}, as a multiple of {second}’s and of the fastest peer’s"
    shapes = [
        f'<rect width="640" height="{height}" rx="8" fill="#fffdf8"/>',
        f'<text x="20" y="30" font-weight="bold">{title}</text>',
    ]
    for row, (workload, peers) in enumerate(leads.items()):
        top = TOP + ROW * row
        shapes.append(f'<text x="{LEFT - 10}" y="{top + BAR + 5}" text-anchor="end">{workload}</text>')
        for y, peer, colour in zip((top, top + BAR + 1), peers, COLOURS, strict=True):
            length = round(unit * peer["lead_of_first"])
            label = f"{peer['lead_of_first']:.1f}× {escape(peer['server'])}"
            shapes += [
                f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR}" fill="{colour}"/>',
                f'<text x="{LEFT + length + 8}" y="{y + 13}">{label}</text>',
            ]
    level = round(LEFT + unit)
    shapes += [
        f'<path d="M{level} {TOP - 6}V{height - 26}" stroke="#333" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{height - 10}" text-anchor="middle">1×</text>',
    ]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="640" height="{height}"'
    return "\n".join(
        [f'<svg {frame} font-family="sans-serif" font-size="14" fill="#333">', *shapes, "</svg>"]
    )


if __name__ == "__main__":
    print(draw([result for name in sys.argv[1:] for result in json.loads(Path(name).read_bytes())]))
