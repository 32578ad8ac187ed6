"""Draw the figures of a report as SVG. Names and tokens are drawn as plain text, never as maths."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import matplotlib
import torch
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from ess.operators.base import Direction
from ess.reporting.findings import Findings
from ess.reporting.measurement import Measurement

Shown = TypeVar("Shown")

STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "ess",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
MAX_NAMED_LAYERS = 6
PANELS_IN_A_ROW, LEGEND_CHARACTERS = 3, 48
TREND_TOKENS = 11
SEPARATORS = set(".!?\n\u3002\uff01\uff1f")  # with the full-width marks of Chinese and Japanese


def svg(draw: Callable[[Axes, Shown], None], shown: Shown, size: tuple[float, float] = (4.2, 2.7)) -> bytes:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure = Figure(figsize=size, layout="constrained")
        draw(figure.subplots(), shown)
        stream = io.BytesIO()
        figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()


def by_position(axes: Axes, report: Findings) -> None:
    """Draw each layer's ESS against position, under its ceiling."""
    colours = _colours(report)
    for one in report.measurements:
        marker = "." if len(one.cuts) < 10 else ""
        axes.fill_between(one.cuts, 0, one.per_cut("ceiling"), facecolor="#eef0f3", edgecolor="#9aa1ab", zorder=0)
        style = "-" if one.direction == "forward" else "--"
        label = _label(one.name) if one.direction == "forward" else None
        axes.plot(
            one.cuts, one.per_cut("entropy"), ls=style, marker=marker, color=colours[one.name], lw=1.3, label=label
        )
    highest = max(one.max("ceiling") for one in report.measurements)
    axes.set_ylabel("ESS")
    if highest > 20 * max(report.max(), 1):
        axes.set_ylabel("ESS, log scale")
        axes.set_yscale("symlog", linthresh=1, linscale=0.3)
        axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="cut", xlim=(0, max(one.length for one in report.measurements)), ylim=(0, None))
    if len(colours) <= MAX_NAMED_LAYERS:
        axes.figure.legend(loc="outside upper center", ncols=2)


class Curve(NamedTuple):
    """A Curve holds one layer's ESS against position, for one of the models on a page."""

    model: int
    label: str
    layer: str
    direction: Direction
    cuts: Tensor
    values: Tensor


def overlaid(axes: Axes, curves: Sequence[Curve]) -> None:
    """Draw a line for each model, in a panel for each layer. All panels have the same scale."""
    layers, figure = list(dict.fromkeys(curve.layer for curve in curves)), axes.figure
    axes.remove()
    rows, columns = panel_grid(curves)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    models = 1 + max(curve.model for curve in curves)
    lines: dict[tuple[int, str], Line2D] = {}
    for curve in curves:
        colour = matplotlib.colormaps["tab10"](curve.model) if models <= 10 else _plasma(curve.model / models)
        style, marker = "-" if curve.direction == "forward" else "--", "." if len(curve.cuts) < 10 else ""
        panel = panels[layers.index(curve.layer)]
        (line,) = panel.plot(curve.cuts, curve.values, ls=style, marker=marker, color=colour, lw=1.3)
        lines.setdefault((curve.model, curve.label), line)
    for panel, layer in zip(panels, layers, strict=False):
        panel.set(title=_label(layer), xlabel="cut", xlim=(0, None))
    for panel in panels[len(layers) :]:
        panel.remove()
    panels[0].set_ylim(0, None)
    figure.supylabel("ESS", fontsize="medium")
    labels = [_label(label, LEGEND_CHARACTERS) for _, label in lines]
    figure.legend(lines.values(), labels, loc="outside right upper")


def panel_grid(curves: Sequence[Curve]) -> tuple[int, int]:
    """Return the rows and columns of panels that `overlaid` draws."""
    layers = len({curve.layer for curve in curves})
    return -(-layers // PANELS_IN_A_ROW), min(layers, PANELS_IN_A_ROW)


def by_channel(axes: Axes, report: Findings) -> None:
    """Draw ESS as a share of the ceiling, with a row per layer and a cell per measured head or channel."""
    layers = [one for one in report.measurements if one.direction == "forward"]
    for row, one in enumerate(layers):
        shares = (one.entropy.nanmean((0, 2)) / one.average("ceiling")).numpy()
        image = axes.imshow(
            shares[None], vmin=0, vmax=1, aspect="auto", interpolation="none", extent=(0, 1, row + 0.46, row - 0.46)
        )
    step = -(-len(layers) // 12)
    axes.set_yticks(range(0, len(layers), step), [_label(one.name) for one in layers[::step]])
    channels = layers[0].channels
    if len(channels) <= 16 and all(one.channels == channels for one in layers):
        ticks = [(n + 0.5) / len(channels) for n in range(len(channels))]
        axes.set_xticks(ticks, map(str, channels), fontsize=7, rotation=90 * (len(channels) > 12))
    else:
        axes.set_xticks([])
    axes.set(xlabel="head or channel", ylim=(len(layers) - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    axes.figure.colorbar(image, label="ESS / ceiling", format="{x:.0%}")


def spectra(axes: Axes, report: Findings) -> None:
    colours = _colours(report)
    for one in report.measurements:
        for values in one.spectra if one.direction == "forward" else []:
            if values[0] > 0:
                shares = (torch.tensor(values, dtype=torch.float64) / values[0]).clamp(min=1e-12).log10()
                axes.plot(range(1, len(values) + 1), shares, color=colours[one.name], lw=0.8, alpha=0.6)
    axes.set(xlabel="rank", ylabel="σ / σ₁", ylim=(-6, 0.1))
    axes.set_yticks([0, -2, -4, -6], ["1", "1e-2", "1e-4", "1e-6"])
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]


def operator(axes: Axes, report: Findings) -> None:
    assert report.picture is not None
    matrix, start = torch.tensor(report.picture.rows, dtype=torch.float64), report.picture.start - 0.5
    scale = float(matrix.abs().quantile(0.98)) or float(matrix.abs().max()) or 1.0  # or the diagonal drowns the rest
    extent = (start, start + len(matrix), start + len(matrix), start)
    image = axes.imshow(matrix.numpy(), cmap="RdBu_r", norm=CenteredNorm(0, scale), interpolation="none", extent=extent)
    axes.set(xlabel="input position", ylabel="output position")
    axes.spines[:].set_visible(True)
    axes.figure.colorbar(image, extend="both")


def by_token(axes: Axes, report: Findings) -> None:
    """Draw the total tolerance-ESS after each token of the first input, as the mean over layers, and its dips below."""
    assert report.tokens is not None
    layers = report.main_branches("forward")
    cuts, figure = layers[0].cuts, axes.figure
    axes.remove()
    above, below = figure.subplots(2, sharex=True)
    for n, tol in enumerate(report.tols):
        total = torch.stack([_total_on_first_input(one, n) for one in layers if one.cuts == cuts]).mean(0)
        above.plot(cuts, total, lw=1.3, label=f"σ > {tol:g}")
        if len(cuts) >= TREND_TOKENS:
            inner, trend = slice(TREND_TOKENS // 2, -(TREND_TOKENS // 2)), total.unfold(0, TREND_TOKENS, 1).mean(1)
            below.plot(cuts[inner], total[inner] / trend - 1, lw=1.3)
    for cut in cuts:
        for panel in (above, below) if SEPARATORS & set(report.tokens[cut - 1]) else ():
            panel.axvspan(cut - 0.5, cut + 0.5, color="#e4e7eb", lw=0, zorder=0)
    above.set(ylabel="total tolerance-ESS", xlim=(0, cuts[-1] + 1), ylim=(0, None))
    above.legend(loc="upper left")
    below.axhline(0, color="#9aa1ab", lw=0.8)
    below.set_ylabel(f"against the mean\nof {TREND_TOKENS} tokens")
    below.yaxis.set_major_formatter("{x:+.0%}")
    below.set_xticks(cuts, [_label(report.tokens[cut - 1]) for cut in cuts], rotation=90, fontsize=7)


def _total_on_first_input(one: Measurement, tolerance: int) -> Tensor:
    return one.tolerance[tolerance, 0].mean(0) * one.groups * one.width


def _colours(report: Findings) -> dict[str, tuple[float, ...]]:
    names = list(dict.fromkeys(one.name for one in report.measurements))
    if len(names) <= MAX_NAMED_LAYERS:
        return {name: matplotlib.colormaps["tab10"](n) for n, name in enumerate(names)}
    return {name: _plasma(n / len(names)) for n, name in enumerate(names)}


def _plasma(share: float) -> tuple[float, ...]:
    return matplotlib.colormaps["plasma"](0.85 * share)  # its end is too pale


def _label(text: str, characters: int = 24) -> str:
    """Shorten a label, and spell out its control characters, which XML forbids."""
    printable = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    printable = printable if len(printable) <= characters else f"…{printable[1 - characters :]}"
    return f"\u200b{printable}"  # a legend would skip a label that starts with "_"
