// Aggregate the `timeline` of GET /overview into chart points. Times are in Unix seconds.
// A timeline runs from `start` to `now`. Each of its `periods` lasts `step_seconds`, and has its totals in `sums`.

import { createRange } from "./axes.js";

const SUM_NAMES = ["predictions", "events", "impressions", "clicks", "predicted_clicks", "loss", "squared_loss"];
/** The number of clicks that a point of the calibration and log-loss charts should have, to limit its noise. */
const TARGET_CLICKS_PER_POINT = 200;
const MIN_POINT_COUNT = 12;

/** Return the total of each of `SUM_NAMES` over `periods`. The service omits sums of 0. */
export const sumPeriods = (periods) =>
  Object.fromEntries(
    SUM_NAMES.map((name) => [name, periods.reduce((total, { sums }) => total + (sums[name] ?? 0), 0)]),
  );

/**
 * Group a timeline's periods into points of `stepSeconds`, each with `start`, `end` and the totals.
 * Points are aligned to multiples of `stepSeconds`, so that a refresh does not regroup the periods.
 */
export function groupPeriods({ start, now, periods }, stepSeconds) {
  const toPointIndex = (timestamp) => Math.floor(timestamp / stepSeconds);
  return createRange(toPointIndex(start), toPointIndex(now)).map((index) => ({
    start: Math.max(index * stepSeconds, start),
    end: Math.min((index + 1) * stepSeconds, now + 1),
    ...sumPeriods(periods.filter((period) => toPointIndex(period.start) === index)),
  }));
}

/**
 * Return the duration of a point in the calibration and log-loss charts, in seconds. It is a power-of-two number
 * of periods: enough for an average of `TARGET_CLICKS_PER_POINT` actual or predicted clicks, unless that leaves
 * fewer than `MIN_POINT_COUNT` points. The minimum is one period.
 */
export function selectAccuracyStepSeconds({ start, now, step_seconds: periodSeconds, periods }) {
  const activePeriods = periods.filter(({ sums }) => sums.impressions);
  const { clicks, predicted_clicks: predictedClicks } = sumPeriods(activePeriods);
  const targetPeriodCount = (TARGET_CLICKS_PER_POINT * activePeriods.length) / Math.max(clicks, predictedClicks, 1);
  const maxPeriodCount = (now - start) / periodSeconds / MIN_POINT_COUNT;
  // Doubling `targetPeriodCount` compensates for rounding down to a power of two.
  const periodCount = Math.max(Math.min(2 * targetPeriodCount, maxPeriodCount), 1);
  return periodSeconds * 2 ** Math.floor(Math.log2(periodCount));
}
