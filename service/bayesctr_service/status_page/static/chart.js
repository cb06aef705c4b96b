// Draw a time-series chart of lines and bands as SVG. Lengths are in pixels, times in Unix seconds.

import { createTimeAxis, TICK_SPACING_PIXELS } from "./axes.js";
import { createSvg, createSvgRoot } from "./dom.js";
import { formatDateTime, formatDuration } from "./format.js";

const CHART_HEIGHT = 160;
const PLOT_TOP = 16;
const PLOT_BOTTOM = CHART_HEIGHT - 20;
const PLOT_LEFT = 42;
const VERSION_LABEL_WIDTH = 26;
/** The minimum distance from the center of a time label to the right edge of the chart. */
const TIME_LABEL_RIGHT_PADDING = 12;
/** The minimum distance from the center of a version label to the right edge of the chart. */
const VERSION_LABEL_RIGHT_PADDING = 8;
const TIME_LABEL_BASELINE = CHART_HEIGHT - 3;
/** The downward shift that centers a value label on its grid line. */
const VALUE_LABEL_SHIFT = 4;
/** The y coordinate at which a version's vertical line starts, just above the plot area. */
const VERSION_MARKER_TOP = PLOT_TOP - 3;
/** The distance from a label to the plot area. */
const LABEL_GAP = 6;
const DOT_RADIUS = 2.5;

/**
 * Create a chart. Where `getValue` or `getLow` returns NaN, the line or band has a gap.
 *
 * @param width The width of the chart.
 * @param timeRange `start` and `end` of the time axis, and `switches`, which has the `version` and
 *   the `time` of each change of the live model version.
 * @param chartSpec.title The accessible name of the chart.
 * @param chartSpec.points The data points. Each covers the time from its `start` to its `end`.
 * @param chartSpec.valueAxis The vertical axis, from axes.js.
 * @param chartSpec.bands Shaded areas, each with `className`, `getLow(point)` and `getHigh(point)`.
 * @param chartSpec.lines Lines, each with `className` and `getValue(point)`.
 * @param chartSpec.formatTooltip A function that returns the tooltip text of a point.
 */
export function createChart(width, timeRange, chartSpec) {
  const { title, points, valueAxis, bands, lines, formatTooltip } = chartSpec;
  const timeAxis = createTimeAxis(timeRange.start, timeRange.end, width / TICK_SPACING_PIXELS);
  const toX = (timestamp) => PLOT_LEFT + (width - PLOT_LEFT) * clampFraction(timeAxis.toFraction(timestamp));
  const toY = (value) => PLOT_BOTTOM - (PLOT_BOTTOM - PLOT_TOP) * clampFraction(valueAxis.toFraction(value));
  const plot = { toX, toY, width, points };
  return createSvgRoot(
    width,
    CHART_HEIGHT,
    { role: "img", "aria-label": title },
    ...drawValueAxis(plot, valueAxis),
    ...drawTimeAxis(plot, timeAxis),
    ...bands.flatMap((band) => drawBand(plot, band)),
    ...drawVersionMarkers(plot, timeRange.switches),
    ...lines.flatMap((line) => drawLine(plot, line)),
    ...points.map((point) => drawTooltip(plot, point, formatTooltip(point))),
  );
}

const clampFraction = (fraction) => Math.min(Math.max(fraction, 0), 1);
const getMidpoint = (point) => (point.start + point.end) / 2;

function drawValueAxis({ toY, width }, { ticks, formatTick }) {
  return ticks.flatMap((tick) => [
    createSvg("line", { class: "grid", x1: PLOT_LEFT, x2: width, y1: toY(tick), y2: toY(tick) }),
    createSvg(
      "text",
      { x: PLOT_LEFT - LABEL_GAP, y: toY(tick) + VALUE_LABEL_SHIFT, "text-anchor": "end" },
      formatTick(tick),
    ),
  ]);
}

/** Draw the time labels, except one that would overflow the right edge. */
function drawTimeAxis({ toX, width }, { ticks, formatTick }) {
  return ticks
    .filter((tick) => toX(tick) < width - TIME_LABEL_RIGHT_PADDING)
    .map((tick) =>
      createSvg("text", { x: toX(tick), y: TIME_LABEL_BASELINE, "text-anchor": "middle" }, formatTick(tick)),
    );
}

/** Split `points` into contiguous segments, dropping the points for which `getValue` returns NaN. */
function splitAtGaps(points, getValue) {
  const segments = [[]];
  for (const point of points) {
    if (Number.isNaN(getValue(point))) segments.push([]);
    else segments.at(-1).push(point);
  }
  return segments.filter((segment) => segment.length);
}

/** Draw each segment as a polyline, or as a dot if it has only one point. */
function drawLine({ toX, toY, points }, { className, getValue }) {
  const toCoordinates = (point) => [toX(getMidpoint(point)), toY(getValue(point))];
  return splitAtGaps(points, getValue).map((segment) => {
    if (segment.length > 1) {
      return createSvg("polyline", { class: `line ${className}`, points: segment.map(toCoordinates).join(" ") });
    }
    const [cx, cy] = toCoordinates(segment[0]);
    return createSvg("circle", { class: `dot ${className}`, cx, cy, r: DOT_RADIUS });
  });
}

/** Draw each segment as a polygon: forward along its upper edge, then backward along its lower edge. */
function drawBand({ toX, toY, points }, { className, getLow, getHigh }) {
  const traceEdge = (segment, getValue) => [
    [toX(segment[0].start), toY(getValue(segment[0]))],
    ...segment.map((point) => [toX(getMidpoint(point)), toY(getValue(point))]),
    [toX(segment.at(-1).end), toY(getValue(segment.at(-1)))],
  ];
  return splitAtGaps(points, getLow).map((segment) => {
    const vertices = [...traceEdge(segment, getHigh), ...traceEdge(segment, getLow).reverse()];
    return createSvg("polygon", { class: `band ${className}`, points: vertices.join(" ") });
  });
}

/** Draw a vertical line where each version became live. If two labels would overlap, draw only the later one. */
function drawVersionMarkers({ toX, width }, switches) {
  return switches.flatMap(({ version, time }, index) => {
    const x = toX(time);
    const nextSwitch = switches[index + 1];
    const hasLabel = !nextSwitch || toX(nextSwitch.time) - x > VERSION_LABEL_WIDTH;
    const labelX = Math.min(x, width - VERSION_LABEL_RIGHT_PADDING);
    const labelAttributes = { x: labelX, y: PLOT_TOP - LABEL_GAP, "text-anchor": "middle" };
    return [
      createSvg("line", { class: "version-marker", x1: x, x2: x, y1: VERSION_MARKER_TOP, y2: PLOT_BOTTOM }),
      hasLabel && createSvg("text", labelAttributes, `v${version}`),
    ];
  });
}

/** Draw a transparent rectangle over a point's time range, which shows `text` on hover. */
function drawTooltip({ toX }, { start, end }, text) {
  const bounds = { x: toX(start), y: PLOT_TOP, width: toX(end) - toX(start), height: PLOT_BOTTOM - PLOT_TOP };
  const heading = `${formatDuration(end - start)} from ${formatDateTime(start)}`;
  return createSvg("rect", { class: "tooltip-area", ...bounds }, createSvg("title", {}, `${heading}\n${text}`));
}
