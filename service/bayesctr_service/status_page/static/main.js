// Entry point of the status page: poll GET /overview, render the response and handle user input.

import { fetchDraws, fetchOverview, hasApiKey, HttpError, setApiKey } from "./api.js";
import { renderDetails } from "./details.js";
import { findElement } from "./dom.js";
import { addCandidate, isPrefilled, readForm, renderForm } from "./form.js";
import { formatTimeWithSeconds } from "./format.js";
import { renderHealth } from "./health.js";
import { renderHistory } from "./history.js";
import { renderPosterior, renderPosteriorMessage } from "./posterior.js";

const REFRESH_INTERVAL_MILLISECONDS = 2000;
/** The length of the recorded timeline above which the charts' default time span changes from "5m" to "1h". */
const MAX_SHORT_TIMELINE_SECONDS = 290;

/** The time span that the user selected, or null to use the default. */
let selectedSpan = null;
let isTimelineShort = true;
/** The last result of `readForm`. Each refresh sends it again, so that the plot shows online updates. */
let submittedForm = null;
let refreshTimer = null;
let latestRefreshId = 0;

/**
 * Fetch and render the overview, schedule the next refresh, and update the posterior plot of the submitted form.
 * After a 401 response, prompt for the API key instead, and stop refreshing until it is entered.
 */
async function refreshPage() {
  clearTimeout(refreshTimer);
  latestRefreshId += 1;
  const refreshId = latestRefreshId;
  const span = selectedSpan ?? (isTimelineShort ? "5m" : "1h");
  const overview = await fetchOverview(span).catch((error) => error); // An Error if the request fails.
  if (refreshId !== latestRefreshId) return; // A newer refresh started during the request.

  const isUnauthorized = overview.status === 401;
  findElement("#login").hidden = !isUnauthorized;
  findElement("main").hidden = isUnauthorized;
  if (isUnauthorized) return promptForApiKey();

  refreshTimer = setTimeout(refreshPage, REFRESH_INTERVAL_MILLISECONDS);
  findElement("#dashboard").classList.toggle("stale", overview instanceof Error);
  if (overview instanceof Error) {
    return renderHealth([{ level: "bad", title: "The service is not responding", reason: formatError(overview) }]);
  }
  const { timeline } = overview;
  if (isTimelineShort && timeline && timeline.now - timeline.start > MAX_SHORT_TIMELINE_SECONDS) {
    isTimelineShort = false;
    return refreshPage();
  }
  renderOverview(overview, span);
  // A form that the URL fragment prefills is submitted automatically.
  submittedForm ??= isPrefilled() ? readForm() : null;
  if (submittedForm && overview.model) await refreshPosterior();
}

function renderOverview(overview, span) {
  findElement("#dashboard").hidden = false;
  findElement("#updated").textContent = `Updated ${formatTimeWithSeconds(Date.now() / 1000)}`;
  for (const button of findElement("#spans").children) button.setAttribute("aria-pressed", button.value === span);
  renderHealth(overview.health);
  renderDetails(overview);
  renderForm(overview.model);
  renderHistory(overview);
}

function promptForApiKey() {
  document.title = "bayesctr";
  findElement("#api-key-error").textContent = hasApiKey() ? "The service rejected that key." : "";
  findElement("#api-key").focus();
}

/** Send `submittedForm` to POST /draws, and render the plot or the error. */
async function refreshPosterior() {
  const form = submittedForm;
  const response = await fetchDraws(form.request).catch((error) => error);
  if (form !== submittedForm) return; // The user submitted the form again during the request.
  if (response instanceof Error) renderPosteriorMessage(formatError(response), "error");
  else renderPosterior(response, form.candidateIndices);
}

const formatError = (error) =>
  error instanceof HttpError ? error.message : "The connection failed. This page retries automatically.";

findElement("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  setApiKey(findElement("#api-key").value);
  event.target.reset();
  refreshPage();
});
findElement("#prediction form").addEventListener("submit", (event) => {
  event.preventDefault();
  submittedForm = readForm();
  refreshPosterior();
});
findElement("#add-candidate").addEventListener("click", addCandidate);
for (const button of findElement("#spans").children) {
  button.addEventListener("click", () => {
    selectedSpan = button.value;
    refreshPage();
  });
}

renderPosteriorMessage("Enter field values and press Predict.", "empty");
refreshPage();
