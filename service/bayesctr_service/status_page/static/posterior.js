// Render each candidate's posterior draws as a dot plot above its mean and credible interval.
// All candidates share one click rate axis. Lengths are in pixels.

import { createLinearAxis, TICK_SPACING_PIXELS } from "./axes.js";
import { createHtml, createSvg, createSvgRoot, findElement, parseInlineCode, updateChildren } from "./dom.js";
import { formatClickRate, formatInteger } from "./format.js";

export const CANDIDATE_LABELS = ["A", "B", "C", "D"];

const HORIZONTAL_MARGIN = 14;
const DOT_PLOT_HEIGHT = 72;
const DOT_DIAMETER = 9;
const MEAN_RING_RADIUS = 4.5;
const INTERVAL_ROW_HEIGHT = 22;
const AXIS_HEIGHT = 16;
const TICK_LABEL_BASELINE = AXIS_HEIGHT - 3;

export const createCandidateBadge = (candidateIndex) =>
  createHtml("span", { class: `badge series-${candidateIndex}` }, CANDIDATE_LABELS[candidateIndex]);

/** Replace the plots with a paragraph that has `message` and the CSS class `className`. */
export const renderPosteriorMessage = (message, className) =>
  updateChildren(findElement("#posterior"), createHtml("p", { class: className }, ...parseInlineCode(message)));

/** Render a POST /draws response. `candidateIndices` has the form column of each prediction. */
export function renderPosterior({ model: version, revision, predictions }, candidateIndices) {
  const container = findElement("#posterior");
  const width = container.clientWidth;
  const maxClickRate = Math.max(...predictions.flatMap(({ draws }) => draws));
  const axis = createLinearAxis(0, maxClickRate, formatClickRate, width / TICK_SPACING_PIXELS);
  const toX = (clickRate) => HORIZONTAL_MARGIN + (width - 2 * HORIZONTAL_MARGIN) * axis.toFraction(clickRate);

  const candidateElements = predictions.map((prediction, index) => {
    const candidateIndex = candidateIndices[index];
    const summaryElements = createSummary(prediction, predictions);
    return createHtml(
      "div",
      { class: `candidate series-${candidateIndex}` },
      createHtml("p", { class: "row" }, createCandidateBadge(candidateIndex), ...summaryElements),
      drawPrediction(prediction, width, toX, axis.ticks),
    );
  });
  const tickLabels = axis.ticks.map((tick) =>
    createSvg("text", { x: toX(tick), y: TICK_LABEL_BASELINE, "text-anchor": "middle" }, axis.formatTick(tick)),
  );
  const drawCount = predictions[0].draws.length;
  const legend =
    drawCount > 1
      ? `Each dot is one of the ${drawCount} draws. The ring is their mean, and the bar is the 90% interval.`
      : "This model is a point estimate, so it has no credible interval.";
  const versionText = `From version ${version}, after ${formatInteger(revision)} online updates.`;
  updateChildren(
    container,
    ...candidateElements,
    createSvgRoot(width, AXIS_HEIGHT, { "aria-hidden": true }, ...tickLabels),
    createHtml("p", { class: "muted small" }, legend),
    version !== "file" && createHtml("p", { class: "muted small" }, versionText),
  );
}

/**
 * Return elements that show a prediction's mean and, unless it is a point estimate, its interval.
 * If there are several `predictions`, also show in how many of its `draws` no other has a higher click rate.
 */
function createSummary({ ctr, low, high, draws }, predictions) {
  const meanElement = createHtml("b", {}, formatClickRate(ctr));
  if (low === null) return [meanElement];
  let text = `${formatClickRate(low)} to ${formatClickRate(high)}`;
  if (predictions.length > 1) {
    const isHighest = (clickRate, drawIndex) => predictions.every((other) => clickRate >= other.draws[drawIndex]);
    text += ` · highest in ${draws.filter(isHighest).length} of ${draws.length} draws`;
  }
  return [meanElement, createHtml("span", { class: "muted" }, text)];
}

/** Draw one candidate's plot. For a point estimate, whose `low` is null, draw only the mean. */
function drawPrediction({ ctr, low, high, draws }, width, toX, ticks) {
  const hasPosterior = low !== null;
  const dotPlotHeight = hasPosterior ? DOT_PLOT_HEIGHT : 0;
  const intervalY = dotPlotHeight + INTERVAL_ROW_HEIGHT / 2;
  const height = dotPlotHeight + INTERVAL_ROW_HEIGHT;
  return createSvgRoot(
    width,
    height,
    { "aria-hidden": true },
    ...ticks.map((tick) => createSvg("line", { class: "grid", x1: toX(tick), x2: toX(tick), y1: 0, y2: height })),
    ...(hasPosterior ? drawDotPlot(draws.map(toX)) : []),
    hasPosterior && createSvg("line", { class: "interval", x1: toX(low), x2: toX(high), y1: intervalY, y2: intervalY }),
    createSvg("circle", { class: "mean", cx: toX(ctr), cy: intervalY, r: MEAN_RING_RADIUS }),
  );
}

/** Stack dots in bins that are one dot wide. Dots overlap if the tallest stack would reach `DOT_PLOT_HEIGHT`. */
function drawDotPlot(xPositions) {
  const countsByBin = new Map();
  const dots = xPositions.map((x) => {
    const binIndex = Math.round(x / DOT_DIAMETER);
    const stackIndex = countsByBin.get(binIndex) ?? 0;
    countsByBin.set(binIndex, stackIndex + 1);
    return { binIndex, stackIndex };
  });
  const spacing = Math.min(DOT_DIAMETER, (DOT_PLOT_HEIGHT - DOT_DIAMETER) / Math.max(...countsByBin.values()));
  return dots.map(({ binIndex, stackIndex }) =>
    createSvg("circle", {
      class: "draw",
      cx: binIndex * DOT_DIAMETER,
      cy: DOT_PLOT_HEIGHT - DOT_DIAMETER / 2 - stackIndex * spacing,
      r: DOT_DIAMETER / 2 - 0.5, // This leaves one pixel between adjacent dots.
    }),
  );
}
