"""Show explanations on one HTML page that needs no network: sequence logos, highlighted text and curves."""

from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from zoo.analysis.explain import Explanation

LETTERS_IN_A_ROW, LETTER_WIDTH, LOGO_HEIGHT, TICK = 80, 12, 64, 10  # the sizes in pixels
CURVE_WIDTH, CURVE_HEIGHT, MOST_CHANNELS = 960, 110, 12
STRONGEST = 8
COLOURS = {  # the usual ones of logos, for proteins by chemistry
    "dna": {"A": "#109648", "C": "#255c99", "G": "#e69500", "T": "#d62839"},
    "protein": {"GSTYC": "#109648", "NQ": "#7b2d9b", "KRH": "#255c99", "DE": "#d62839"},
}


def render(explanations: Sequence[Explanation], run: str, *, is_regression: bool) -> str:
    loader = jinja2.PackageLoader("zoo.analysis", "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    letters = sorted({unit for one in explanations if one.kind in COLOURS for unit in one.units})
    return environment.get_template("explain.html").render(
        run=run,
        is_regression=is_regression,
        kind=explanations[0].kind,
        glyphs={ord(letter): _glyph(letter) for letter in letters},
        records=list(map(_record, explanations)),
    )


def _record(one: Explanation) -> dict[str, Any]:
    peak = int(np.abs(one.effects).argmax())
    shares = one.effects / (abs(one.effects[peak]) or 1)  # from -1 to 1
    firsts = np.arange(0, len(shares), one.block)
    strongest = [place for place in firsts[np.argsort(-shares[firsts], kind="stable")][:STRONGEST] if shares[place] > 0]
    shown = {
        "about": one,
        "largest": {"position": one.first + peak, "effect": one.effects[peak]},
        "strongest": [
            (one.first + place, "" if one.kind == "series" else one.units[place], one.effects[place])
            for place in strongest
        ],
    }
    if one.kind in COLOURS:
        return shown | {"logo": _logo(one, shares)}
    if one.kind == "series":
        return shown | {"curve": _curve(one, shares)}
    return shown | {"text": list(zip(one.units, shares.tolist(), one.effects.tolist(), strict=True))}


def _logo(one: Explanation, shares: np.ndarray) -> dict[str, Any]:
    colours = {letter: colour for group, colour in COLOURS[one.kind].items() for letter in group}
    above, below = LOGO_HEIGHT * max(shares.max(), 0), LOGO_HEIGHT * max(-shares.min(), 0)
    letters = [
        {
            "letter": letter,
            "glyph": ord(letter),
            "number": one.first + place,
            "x": place % LETTERS_IN_A_ROW * LETTER_WIDTH,
            "bottom": above - LOGO_HEIGHT * min(share, 0),
            "height": LOGO_HEIGHT * abs(share),
            "colour": colours.get(letter, "#333"),
            "effect": one.effects[place],
            "has_tick": (one.first + place) % TICK == 0,
        }
        for place, (letter, share) in enumerate(zip(one.units, shares.tolist(), strict=True))
    ]
    rows = [letters[start : start + LETTERS_IN_A_ROW] for start in range(0, len(letters), LETTERS_IN_A_ROW)]
    return {
        "rows": rows,
        "axis": above,
        "height": above + below,
        "step": LETTER_WIDTH,
        "width": LETTERS_IN_A_ROW * LETTER_WIDTH,
    }


def _curve(one: Explanation, shares: np.ndarray) -> dict[str, Any]:
    step, lines = CURVE_WIDTH / len(shares), []
    for channel in one.units.T[:MOST_CHANNELS]:
        places = np.flatnonzero(np.isfinite(channel))
        values = channel[places] - channel[places].min(initial=np.inf)
        heights = CURVE_HEIGHT * (0.95 - 0.9 * values / (values.max(initial=0) or 1))
        lines.append(" ".join(f"{(x + 0.5) * step:.1f},{y:.1f}" for x, y in zip(places, heights, strict=True)))
    bars = [(place * step, one.first + place, shares[place], one.effects[place]) for place in range(len(shares))]
    return {
        "lines": lines,
        "bars": bars,
        "step": step,
        "width": CURVE_WIDTH,
        "height": CURVE_HEIGHT,
        "channels": one.units.shape[1],
    }


def _glyph(letter: str) -> str:
    """Return a letter's outline as an SVG path, one unit wide and high above its baseline, so that it needs no font."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.path import Path
    from matplotlib.textpath import TextPath

    path = TextPath((0, 0), letter, size=1, prop=FontProperties(family="DejaVu Sans Mono", weight="bold"))
    box, commands = path.get_extents(), {Path.MOVETO: "M", Path.LINETO: "L", Path.CURVE3: "Q", Path.CURVE4: "C"}
    return "".join(
        commands[code]
        + " ".join(f"{(x - box.x0) / box.width:.3f},{(box.y0 - y) / box.height:.3f}" for x, y in points.reshape(-1, 2))
        if code in commands
        else "Z"
        for points, code in path.iter_segments(simplify=False)
    )
