// Format numbers and times for display. A timestamp is in Unix seconds and is shown in local time.

/** The shortest duration that is shown in minutes. */
const MINUTES_THRESHOLD_SECONDS = 90;
/** The shortest duration that is shown in hours. */
const HOURS_THRESHOLD_SECONDS = 90 * 60;

const createNumberFormatter = (options) => new Intl.NumberFormat("en", options).format;
const createTimeFormatter = (options) => (timestamp) => new Date(1000 * timestamp).toLocaleString("en-GB", options);

export const formatInteger = createNumberFormatter({ maximumFractionDigits: 0 });
export const formatCompact = createNumberFormatter({ notation: "compact", maximumSignificantDigits: 3 });
export const formatRatio = createNumberFormatter({ minimumFractionDigits: 2, maximumFractionDigits: 2 });
export const formatLogloss = createNumberFormatter({ minimumSignificantDigits: 4, maximumSignificantDigits: 4 });
export const formatDecimal = createNumberFormatter({ maximumSignificantDigits: 4 });
export const formatPercent = createNumberFormatter({ style: "percent" });
export const formatClickRate = createNumberFormatter({ style: "percent", maximumSignificantDigits: 3 });

export const formatTimeWithSeconds = createTimeFormatter({ timeStyle: "medium" });
export const formatTime = createTimeFormatter({ timeStyle: "short" });
export const formatDate = createTimeFormatter({ day: "numeric", month: "short" });
export const formatDateTime = createTimeFormatter({ dateStyle: "medium", timeStyle: "medium" });

/** Format `seconds` in seconds, minutes or hours, depending on its magnitude. */
export function formatDuration(seconds) {
  if (seconds < MINUTES_THRESHOLD_SECONDS) return `${formatInteger(seconds)} s`;
  if (seconds < HOURS_THRESHOLD_SECONDS) return `${formatInteger(seconds / 60)} min`;
  return `${formatInteger(seconds / 3600)} h`;
}
