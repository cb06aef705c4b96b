// Render the traffic, calibration and log-loss charts, each under a headline with its recent value.
// A chart "point" has the totals of one or more periods of the timeline. See periods.js.

import { createLinearAxis, createRatioAxis } from "./axes.js";
import { createChart } from "./chart.js";
import { createHtml, findElement, updateChildren } from "./dom.js";
import { formatCompact, formatDecimal, formatDuration, formatInteger, formatLogloss, formatRatio } from "./format.js";
import { groupPeriods, selectAccuracyStepSeconds, sumPeriods } from "./periods.js";

/** The half-width of a 95% normal interval, in standard deviations. */
const Z_SCORE_95 = 1.96;
/** The minimum length of the time axis, which applies just after recording has begun. */
const MIN_TIME_RANGE_SECONDS = 20;
/** How often each worker reports its traffic to Redis. */
const REPORT_INTERVAL_SECONDS = 1;
/** The elapsed time after which the traffic chart shows the current, incomplete period. */
const MIN_INCOMPLETE_PERIOD_SECONDS = 10 * REPORT_INTERVAL_SECONDS;
/** The CSS classes of each line in the traffic chart, by the name of the total that it plots. */
const TRAFFIC_LINE_CLASSES = { predictions: "series-0", events: "series-1", impressions: "series-2 dashed" };

/** Render the charts from a GET /overview response. If it has no timeline, dim the previous charts. */
export function renderHistory({ timeline, recent, feedback }) {
  const section = findElement("#history");
  section.classList.toggle("stale", !timeline);
  section.hidden = feedback.state === "off" || (!timeline && !section.querySelector("svg"));
  if (!timeline) return;

  const { start, now, switches } = timeline;
  const timeRange = { start, end: Math.max(now + 1, start + MIN_TIME_RANGE_SECONDS), switches };
  const accuracyPoints = groupPeriods(timeline, selectAccuracyStepSeconds(timeline));
  const totals = sumPeriods(timeline.periods);
  // A chart without data gets a falsy spec.
  const chartSpecs = {
    traffic: (totals.predictions || totals.events || totals.impressions) && createTrafficChartSpec(timeline),
    calibration: totals.impressions && createCalibrationChartSpec(accuracyPoints),
    logloss: totals.impressions && createLoglossChartSpec(accuracyPoints, totals.clicks / totals.impressions),
  };
  for (const [name, { value, caption, detail }] of Object.entries(formatHeadlines(recent))) {
    const headline = findElement(`#${name} .headline`);
    updateChildren(headline, createHtml("b", {}, value), ` ${caption}`, createHtml("span", {}, detail));
    const container = findElement(`#${name} .plot`);
    if (chartSpecs[name]) {
      updateChildren(container, createChart(container.clientWidth, timeRange, chartSpecs[name]));
    } else {
      const message = name === "traffic" ? "No requests in this span." : "No impressions were learned in this span.";
      updateChildren(container, createHtml("p", { class: "empty" }, message));
    }
  }
}

/** Return the `value`, `caption` and `detail` text of each chart's headline, from the overview's `recent` metrics. */
function formatHeadlines({ seconds, sums, calibration, logloss, baseline_logloss: baselineLogloss }) {
  const windowText = seconds > 1 ? `in the last ${formatDuration(seconds)}` : "since recording began";
  const formatPerSecond = (count = 0) => formatCompact(count / seconds); // The service omits sums of 0.
  const formatBound = (bound) => (bound === null ? "∞" : formatRatio(bound));
  const emptyHeadline = { value: "–", caption: "", detail: `No impressions learned ${windowText}` };
  const headlines = {
    traffic: {
      value: formatPerSecond(sums.predictions),
      caption: `predictions per second ${windowText}`,
      detail: `and ${formatPerSecond(sums.events)} feedback events per second`,
    },
    calibration: emptyHeadline,
    logloss: emptyHeadline,
  };
  if (calibration) {
    const intervalText = `${formatBound(calibration.low)} to ${formatBound(calibration.high)}`;
    headlines.calibration = {
      value: calibration.value === null ? "–" : formatRatio(calibration.value),
      caption: windowText,
      detail: `95% interval ${intervalText}, from ${formatInteger(sums.clicks ?? 0)} clicks`,
    };
  }
  if (logloss) {
    headlines.logloss = {
      value: formatLogloss(logloss.value),
      caption: windowText,
      detail: baselineLogloss
        ? `Constant baseline: ${formatLogloss(baselineLogloss)}`
        : "All impressions had the same outcome",
    };
  }
  return headlines;
}

/** Return the `chartSpec` argument of `createChart` for the traffic per second. */
function createTrafficChartSpec(timeline) {
  // Workers have not reported the last second yet, so a short incomplete period would understate the rate.
  const reportedUntil = timeline.now - REPORT_INTERVAL_SECONDS;
  const points = groupPeriods(timeline, timeline.step_seconds)
    .map((point) => ({ ...point, seconds: Math.min(point.end, timeline.now) - point.start }))
    .filter((point) => point.end <= reportedUntil || point.seconds > MIN_INCOMPLETE_PERIOD_SECONDS);
  const lines = Object.entries(TRAFFIC_LINE_CLASSES).map(([name, className]) => ({
    className,
    getValue: (point) => point[name] / point.seconds,
  }));
  const maxValue = Math.max(0, ...lines.flatMap(({ getValue }) => points.map(getValue)));
  return {
    title: "Predictions, feedback events and learned impressions per second",
    points,
    valueAxis: createLinearAxis(0, maxValue, formatCompact),
    bands: [],
    lines,
    formatTooltip: (point) =>
      Object.keys(TRAFFIC_LINE_CLASSES)
        .map((name) => `${formatInteger(point[name])} ${name}`)
        .join("\n"),
  };
}

/** Return the `chartSpec` for the ratio of predicted to actual clicks. */
function createCalibrationChartSpec(points) {
  const getRatio = (point) => (point.impressions ? point.predicted_clicks / point.clicks : NaN);
  // The band contains about 95% of the ratios that a calibrated model would give. The square root of a
  // Poisson count has a standard deviation of about 1/2.
  const computeBound = ({ impressions, predicted_clicks: predictedClicks }, zScore) =>
    impressions ? predictedClicks / Math.max(Math.sqrt(predictedClicks) - zScore / 2, 0) ** 2 : NaN;
  return {
    title: "Ratio of predicted to actual clicks",
    points,
    valueAxis: createRatioAxis(points.filter((point) => point.impressions).map(getRatio)),
    bands: [
      {
        className: "neutral",
        getLow: (point) => computeBound(point, -Z_SCORE_95),
        getHigh: (point) => computeBound(point, Z_SCORE_95),
      },
    ],
    lines: [{ className: "series-0", getValue: getRatio }],
    formatTooltip: (point) =>
      `${formatDecimal(point.predicted_clicks)} predicted clicks, ${formatInteger(point.clicks)} actual`,
  };
}

/** Return the `chartSpec` for the log-loss. The baseline predicts the constant `clickRate` for every impression. */
function createLoglossChartSpec(points, clickRate) {
  const toMean = (sum, point) => (point.impressions ? sum / point.impressions : NaN);
  const getLogloss = (point) => toMean(point.loss, point);
  const getBaselineLogloss = (point) =>
    toMean(-point.clicks * Math.log(clickRate) - (point.impressions - point.clicks) * Math.log1p(-clickRate), point);
  // The band is the 95% confidence interval of the mean log-loss.
  const computeBound = (point, zScore) => {
    const variance = Math.max(toMean(point.squared_loss, point) - getLogloss(point) ** 2, 0);
    return getLogloss(point) + zScore * Math.sqrt(variance / point.impressions);
  };
  const values = [...points.map(getLogloss), ...points.map(getBaselineLogloss)].filter(Number.isFinite);
  return {
    title: "Log-loss of the model and of a constant baseline",
    points,
    // The axis extends at least 10% below the lowest value and 10% above the highest value.
    valueAxis: createLinearAxis(Math.max(0.9 * Math.min(...values), 0), 1.1 * Math.max(...values), formatDecimal),
    bands: [
      {
        className: "series-0",
        getLow: (point) => computeBound(point, -Z_SCORE_95),
        getHigh: (point) => computeBound(point, Z_SCORE_95),
      },
    ],
    lines: [
      { className: "neutral dashed", getValue: getBaselineLogloss },
      { className: "series-0", getValue: getLogloss },
    ],
    formatTooltip: (point) =>
      point.impressions
        ? `${formatLogloss(getLogloss(point))} on ${formatInteger(point.impressions)} impressions`
        : "No impressions",
  };
}
