"""Configure Matplotlib to draw SVG plots that can be embedded in an HTML page.

A predictor is one of the models, or columns of predicted probabilities, that the report compares.
Its index selects its color and marker, which repeat if there are more predictors than styles.
"""

import io
import itertools
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

GRAY = "#8a8f98"
DEFAULT_WIDTH_INCHES = 4.6
_DEFAULT_HEIGHT_INCHES = 3.5
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
"""The Okabe-Ito palette, which is safe for color-blind readers."""
_MARKERS = ["o", "s", "^", "D", "v"]
_MARKER_SYMBOLS = ["●", "■", "▲", "◆", "▼"]
"""The Unicode character that looks like each of `_MARKERS`, for the HTML legend."""
_MAX_RANGE_RATIO_FOR_DENSE_TICKS = 200
"""Ratio of a logarithmic axis's upper to lower limit, below which a decade has three ticks."""
_RC_PARAMS = {
    "svg.fonttype": "none",  # Emit text, not outlines, so that the browser supplies the fonts.
    "text.parse_math": False,  # A "$" in user data must not start a formula.
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GRAY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaed",
    "lines.markersize": 4,
    "lines.linewidth": 1.4,
}


def get_color(predictor_index: int) -> str:
    """Return the color that identifies a predictor in every plot.

    Args:
        predictor_index: Index of the predictor in the comparison.
    """
    return _COLORS[predictor_index % len(_COLORS)]


def get_marker_symbol(predictor_index: int) -> str:
    """Return the Unicode character that looks like a predictor's plot marker.

    Args:
        predictor_index: Index of the predictor in the comparison.
    """
    return _MARKER_SYMBOLS[predictor_index % len(_MARKER_SYMBOLS)]


def get_line_style(predictor_index: int) -> dict[str, Any]:
    """Return a predictor's color and marker as keyword arguments for `Axes.plot`.

    Args:
        predictor_index: Index of the predictor in the comparison.
    """
    marker = _MARKERS[predictor_index % len(_MARKERS)]
    return {"color": get_color(predictor_index), "marker": marker}


def set_percent_ticks(axis: Axis) -> None:
    """Label the ticks as percentages, each with only the digits that it needs (0.002%, 30%).

    Args:
        axis: Linear or logarithmic axis whose values are fractions. Set its limits first.
    """
    if axis.get_scale() == "log":
        low, high = axis.get_view_interval()
        # The ticks are at these multiples of each power of 10.
        multiples = (1, 2, 5) if high < _MAX_RANGE_RATIO_FOR_DENSE_TICKS * low else (1,)
        axis.set_major_locator(LogLocator(subs=multiples))
        axis.set_minor_locator(NullLocator())
    else:
        axis.set_major_locator(MaxNLocator(nbins=5, steps=[1, 2, 5, 10]))
    # Rounding removes floating-point error, which would label a tick at 0 as 1e-15%.
    axis.set_major_formatter(
        FuncFormatter(lambda fraction, _position: f"{round(100 * fraction, 10):g}%")
    )


class Canvas:
    """Creates the plots of one page and converts them to SVG. Get one from `open_canvas`."""

    def __init__(self) -> None:
        self._plot_ids = itertools.count()

    def create_axes(
        self,
        x_label: str,
        y_label: str,
        height_inches: float = _DEFAULT_HEIGHT_INCHES,
        width_inches: float = DEFAULT_WIDTH_INCHES,
    ) -> Axes:
        """Create a figure and return its only axes.

        Args:
            x_label: Label of the horizontal axis.
            y_label: Label of the vertical axis.
            height_inches: Height of the figure.
            width_inches: Width of the figure.
        """
        axes = Figure((width_inches, height_inches), layout="tight").add_subplot()
        axes.set(xlabel=x_label, ylabel=y_label)
        return axes

    def render_svg(self, axes: Axes) -> Markup:
        """Return an `<svg>` element, which is safe to embed because Matplotlib escapes all text.

        Element ids must be unique in a page. So each plot gets its own salt for the ids that
        Matplotlib derives from hashes, and the ids of `<g>` elements are removed.

        Args:
            axes: Axes from `create_axes`, with the plot drawn on them.
        """
        output = io.StringIO()
        figure = axes.get_figure(root=True)
        # A value of None makes Matplotlib omit that metadata entry.
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        with matplotlib.rc_context({"svg.hashsalt": str(next(self._plot_ids))}):
            figure.savefig(output, format="svg", metadata=no_metadata)  # type: ignore[union-attr]
        document = output.getvalue()
        svg_element = document[document.index("<svg") :]
        return Markup(re.sub(r'<g id="[^"]*"', "<g", svg_element))


@contextmanager
def open_canvas() -> Iterator[Canvas]:
    """Yield a canvas in the report's style, without using or changing the user's rcParams."""
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        # The browser draws the text, so glyphs that Matplotlib's fonts lack do not matter.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield Canvas()
