// Create chart axes. An axis has `ticks` (the labeled values), `formatTick`, and `toFraction`,
// which maps a value to 0 at the start of the axis and to 1 at its end.

import { formatDate, formatRatio, formatTime, formatTimeWithSeconds } from "./format.js";

/** The horizontal space for one tick label, in pixels. */
export const TICK_SPACING_PIXELS = 70;

const SECONDS_PER_DAY = 86_400;
/** The possible intervals between the ticks of a time axis. */
const TIME_STEPS_SECONDS = [
  ...[5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 10_800, 21_600, 43_200],
  ...[1, 2, 4, 7, 14].map((days) => days * SECONDS_PER_DAY),
];
/** The possible steps of a linear axis, before multiplication by a power of ten. */
const STEP_MULTIPLIERS = [1, 2, 2.5, 5, 10];

/** Return the integers from `first` to `last`, inclusive. */
export const createRange = (first, last) =>
  Array.from({ length: Math.max(last - first + 1, 0) }, (_, index) => first + index);

/** Create an axis that covers `minimum` to `maximum` in about `stepCount` steps. */
export function createLinearAxis(minimum, maximum, formatTick, stepCount = 4) {
  // If `minimum` equals `maximum`, use `maximum` as the size of the range, or 1 if `maximum` is 0.
  const exactStep = (maximum - minimum || maximum || 1) / stepCount;
  const powerOfTen = 10 ** Math.floor(Math.log10(exactStep));
  const step = powerOfTen * STEP_MULTIPLIERS.find((multiplier) => multiplier * powerOfTen >= exactStep);
  const firstIndex = Math.floor(minimum / step);
  const lastIndex = Math.max(Math.ceil(maximum / step), firstIndex + 1);
  return {
    ticks: createRange(firstIndex, lastIndex).map((index) => index * step),
    formatTick,
    toFraction: (value) => (value / step - firstIndex) / (lastIndex - firstIndex),
  };
}

/** Create a logarithmic axis for `ratios`, with 1 at its center. It extends at most from 1/4 to 4. */
export function createRatioAxis(ratios) {
  const maxDeviation = Math.max(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)));
  const [innerTick, outerTick] = selectRatioTicks(maxDeviation);
  return {
    ticks: [1 / outerTick, 1 / innerTick, 1, innerTick, outerTick],
    formatTick: formatRatio,
    toFraction: (ratio) => 0.5 + Math.log(ratio) / Math.log(outerTick) / 2,
  };
}

/** Return the two ticks above 1. `maxDeviation` is the largest factor by which a plotted ratio differs from 1. */
function selectRatioTicks(maxDeviation) {
  if (maxDeviation <= 1.5) return [1.25, 1.5];
  if (maxDeviation <= 2) return [1.5, 2];
  return [2, 4];
}

/**
 * Create an axis from `start` to `end`, in Unix seconds, with up to about `maxTickCount` ticks.
 * The ticks are at multiples of one of `TIME_STEPS_SECONDS` in local time.
 */
export function createTimeAxis(start, end, maxTickCount) {
  const stepSeconds =
    TIME_STEPS_SECONDS.find((seconds) => seconds * maxTickCount >= end - start) ?? TIME_STEPS_SECONDS.at(-1);
  // `zoneOffsetSeconds` is UTC minus local time.
  const zoneOffsetSeconds = 60 * new Date(1000 * end).getTimezoneOffset();
  const firstIndex = Math.ceil((start - zoneOffsetSeconds) / stepSeconds);
  const lastIndex = Math.floor((end - zoneOffsetSeconds) / stepSeconds);
  return {
    ticks: createRange(firstIndex, lastIndex).map((index) => index * stepSeconds + zoneOffsetSeconds),
    formatTick: selectTimeFormatter(stepSeconds),
    toFraction: (timestamp) => (timestamp - start) / (end - start),
  };
}

function selectTimeFormatter(stepSeconds) {
  if (stepSeconds < 60) return formatTimeWithSeconds;
  if (stepSeconds < SECONDS_PER_DAY) return formatTime;
  return formatDate;
}
