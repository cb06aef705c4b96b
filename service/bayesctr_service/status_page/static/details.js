// Render the Model, Feedback and Versions cards, and the version badge in the header.

import { createHtml, findElement, parseInlineCode, updateChildren } from "./dom.js";
import { formatClickRate, formatDateTime, formatDuration, formatInteger, formatPercent } from "./format.js";

/**
 * The badge text of each version state. `wanted` is the target version, which is not live yet.
 * `refused` was rejected by the validation gate, and `kept` is retained for a rollback.
 */
const VERSION_STATE_LABELS = { live: "live", wanted: "wanted, catching up", refused: "refused", kept: "kept" };

/** Render the cards from a GET /overview response. A card that has no data is hidden. */
export function renderDetails({ model, feedback, versions }) {
  // The state is "off" if the service has no Redis, and "no_redis" if Redis is unreachable.
  const hasFeedbackCounters = !["off", "no_redis"].includes(feedback.state);
  findElement("#version").hidden = !model;
  updateChildren(findElement("#version"), model && formatVersionBadge(model.version));
  renderPropertyCard("#model", model && formatModelProperties(model));
  renderPropertyCard("#feedback", hasFeedbackCounters && formatFeedbackProperties(feedback));
  findElement("#versions").hidden = !versions.length;
  updateChildren(findElement("#versions ol"), ...versions.map(createVersionItem));
}

const formatVersionBadge = (version) => (version === "file" ? "model file" : `version ${version}`);

/** Fill the card at `selector` with `properties`, an object of values by label. Hide it if `properties` is falsy. */
function renderPropertyCard(selector, properties) {
  findElement(selector).hidden = !properties;
  updateChildren(findElement(`${selector} dl`), ...Object.entries(properties || {}).map(createPropertyRow));
}

const createPropertyRow = ([label, value]) =>
  createHtml("div", {}, createHtml("dt", {}, label), createHtml("dd", {}, value));

const formatModelProperties = (model) => ({
  "Version": model.version,
  "Online updates": formatInteger(model.revision),
  "Preset": model.preset,
  // A point estimate has one draw.
  "Posterior draws": model.draws > 1 ? formatInteger(model.draws) : "none",
  "Levels": formatInteger(model.levels),
  "Training rows": formatInteger(model.trained_rows),
  "Training click rate": formatClickRate(model.trained_click_rate),
});

const formatFeedbackProperties = (feedback) => ({
  "Impressions learned": formatInteger(feedback.learned_impressions),
  "Clicks learned": formatInteger(feedback.learned_clicks),
  "Pending events": formatInteger(feedback.waiting),
  "Lag": formatDuration(feedback.lag_seconds),
  "Stream usage": formatPercent(feedback.stream_used),
  "Late / unmatched clicks": [feedback.late_clicks, feedback.unmatched_clicks].map(formatInteger).join(" / "),
  "Duplicate / expired": [feedback.duplicates, feedback.expired].map(formatInteger).join(" / "),
});

function createVersionItem({ version, state, published_at: publishedAt, note, verdict: gateSummary }) {
  return createHtml(
    "li",
    {},
    createHtml(
      "div",
      { class: "row" },
      createHtml("strong", {}, `Version ${version}`),
      createHtml("span", { class: `badge ${state}` }, VERSION_STATE_LABELS[state]),
      createHtml("time", { class: "muted small" }, formatDateTime(publishedAt)),
    ),
    note && createHtml("p", { class: "muted" }, note),
    gateSummary && createHtml("p", {}, ...parseInlineCode(gateSummary)),
  );
}
