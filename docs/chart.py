"""Draws the first server's leads: `python docs/chart.py results.json > docs/performance.svg`."""

import json
import sys
from html import escape
from pathlib import Path

LEFT, BARS, ROW, TOP = 90, 480, 32, 52


def draw(results: list[dict]) -> str:
    leads = [result for result in results if "lead_of_first" in result]
    unit = BARS / max(result["lead_of_first"] for result in leads)
    height = TOP + ROW * len(leads) + 24
    first, other = escape(results[0]["server"]), escape(leads[0]["server"])
    shapes = [
        f'<rect width="640" height="{height}" rx="8" fill="#fffdf8"/>',
        f'<text x="20" y="30" font-weight="bold">Throughput of {first}, as a multiple of {other}’s</text>',
    ]
    for row, result in enumerate(leads):
        y, length = TOP + ROW * row, round(unit * result["lead_of_first"])
        shapes += [
            f'<text x="{LEFT - 10}" y="{y + 16}" text-anchor="end">{result["workload"]}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="22" fill="#e09132"/>',
            f'<text x="{LEFT + length + 8}" y="{y + 16}">{result["lead_of_first"]:.1f}×</text>',
        ]
    level = round(LEFT + unit)
    shapes += [
        f'<path d="M{level} {TOP - 6}V{height - 26}" stroke="#333" stroke-dasharray="3"/>',
        f'<text x="{level}" y="{height - 10}" text-anchor="middle">{other}</text>',
    ]
    frame = f'xmlns="http://www.w3.org/2000/svg" width="640" height="{height}"'
    return "\n".join(
        [f'<svg {frame} font-family="sans-serif" font-size="14" fill="#333">', *shapes, "</svg>"]
    )


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_text())))
