"""Style and save the figures that go into a paper."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

TEXT_WIDTH = 6.75  # inches, across both columns of a paper
# Okabe and Ito's colours, which colour-blind readers tell apart, without their yellow, and two of Paul Tol's.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#882255", "#999933")
MARKERS = "osD^vPX*"  # one fewer than the colours, so a pair comes again only after 72 labels
ENDINGS = (".pdf", ".png")
PAPER: dict[str, Any] = {
    "text.parse_math": False,  # a label may hold a "$"
    "font.size": 8,
    "axes.titlesize": 9,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e3e3e3",
    "grid.linewidth": 0.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # TrueType: publishers refuse Type 3 fonts
}


class Style(NamedTuple):
    """A Style says how one label's line is drawn: `axes.plot(x, y, **style._asdict())`."""

    color: str
    marker: str


def paper_style() -> AbstractContextManager[None]:
    """Return the context in which to create and draw a figure, whatever the user's `matplotlibrc` says.

    All text in it is plain, never maths. Matplotlib's own ticks on a logarithmic axis are maths, so give such an axis
    a formatter, as `log_axis` does.
    """
    return matplotlib.style.context(["default", PAPER])


def styles_for(labels: Iterable[str]) -> dict[str, Style]:
    """Give each label a colour and a marker, in the order in which the labels first appear."""
    return {
        label: Style(COLORS[number % len(COLORS)], MARKERS[number % len(MARKERS)])
        for number, label in enumerate(dict.fromkeys(labels))
    }


def log_axis(axes: Axes, which: Literal["x", "y"], *, base: int = 10) -> None:
    """Make an axis logarithmic, with plain numbers as its ticks. Call it after the data is drawn."""
    (axes.set_xscale if which == "x" else axes.set_yscale)("log", base=base)
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = sorted(axis.get_view_interval())
    if base == 10 and high / low < 100:  # powers of ten alone would be too few
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(lambda value, _: f"{value:,.10g}")
    axis.set_minor_formatter(NullFormatter())


def save(figure: Figure, path_without_ending: Path) -> list[Path]:
    """Write the figure as PDF and PNG, and return the two paths. The same figure gives the same bytes."""
    paths = [Path(f"{path_without_ending}{ending}") for ending in ENDINGS]
    with paper_style():  # ticks are made when the figure is rendered
        for path in paths:
            figure.savefig(path, metadata={"CreationDate": None} if path.suffix == ".pdf" else None)
    return paths
