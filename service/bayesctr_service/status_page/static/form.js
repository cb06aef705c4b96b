// Render and read the prediction form, which has a row per model input and a column per candidate.
// A model input is a JSON key that the model reads. GET /overview lists them in `model.columns`.
// The URL fragment can prefill the form: `#ad=1&ad=2` sets `ad` to 1 in candidate A and to 2 in candidate B.

import { createRange } from "./axes.js";
import { createHtml, findElement } from "./dom.js";
import { CANDIDATE_LABELS, createCandidateBadge } from "./posterior.js";

const MIN_CANDIDATES = 2;
const MAX_CANDIDATES = CANDIDATE_LABELS.length;
const PLACEHOLDERS_BY_VALUE_TYPE = {
  category: "",
  number: "number",
  sparse: "index:value …",
  time: "2024-05-10T09:30Z",
};

const fragmentParameters = new URLSearchParams(location.hash.slice(1));
/** The entered text. Each key is the name of a model input, and its value is an array indexed by candidate. */
const textsByName = new Map([...fragmentParameters.keys()].map((name) => [name, fragmentParameters.getAll(name)]));
const prefilledCounts = [...textsByName.values()].map((texts) => texts.length);
let candidateCount = Math.min(Math.max(MIN_CANDIDATES, ...prefilledCounts), MAX_CANDIDATES);
let modelInputs = [];

/** Rebuild the form if the inputs of `model` have changed, keeping the entered text. Hide it if `model` is null. */
export function renderForm(model) {
  findElement("#prediction").hidden = !model;
  if (!model || JSON.stringify(model.columns) === JSON.stringify(modelInputs)) return;
  modelInputs = model.columns;
  renderTable();
}

export function addCandidate() {
  candidateCount += 1;
  renderTable();
}

/** Return whether the URL fragment sets any of the model's inputs. */
export const isPrefilled = () => modelInputs.some(({ name }) => fragmentParameters.has(name));

/**
 * Return the `request` for POST /draws, and `candidateIndices`, the form column of each of its candidates.
 * Candidate A is sent as the context, and the other candidates override its values.
 * Empty candidates after A are omitted.
 */
export function readForm() {
  const otherIndices = createRange(1, candidateCount - 1).filter((index) => Object.keys(readCandidate(index)).length);
  const missingValues = Object.fromEntries(modelInputs.map(({ name }) => [name, null]));
  return {
    candidateIndices: [0, ...otherIndices],
    request: {
      context: { ...missingValues, ...readCandidate(0) },
      candidates: [{}, ...otherIndices.map(readCandidate)],
    },
  };
}

/** Return the non-empty values of the candidate at `candidateIndex`, keyed by the name of the model input. */
function readCandidate(candidateIndex) {
  const entries = modelInputs
    .map(({ name }) => [name, textsByName.get(name)[candidateIndex]])
    .filter(([, text]) => text)
    .map(([name, text]) => [name, parseValue(text)]);
  return Object.fromEntries(entries);
}

/**
 * Return the parsed array if `text` is a JSON array of strings, and otherwise `text` itself.
 * Numbers are sent as strings, because JSON.parse would round a large integer id.
 */
function parseValue(text) {
  try {
    const value = JSON.parse(text);
    return Array.isArray(value) && value.every((item) => typeof item === "string") ? value : text;
  } catch {
    return text;
  }
}

function renderTable() {
  const headerCells = createRange(0, candidateCount - 1).map((index) =>
    createHtml("th", { scope: "col" }, createCandidateBadge(index)),
  );
  findElement("#prediction table").replaceChildren(
    createHtml("thead", {}, createHtml("tr", {}, createHtml("td"), ...headerCells)),
    createHtml("tbody", {}, ...modelInputs.map(createRow)),
  );
  findElement("#add-candidate").hidden = candidateCount >= MAX_CANDIDATES;
}

/** Create the table row of one model input, with an <input> element for each candidate. */
function createRow({ name, reading: valueType }) {
  if (!textsByName.has(name)) textsByName.set(name, []);
  const texts = textsByName.get(name);
  const inputElements = createRange(0, candidateCount - 1).map((index) => {
    const input = createHtml("input", {
      "aria-label": `${name} of ${CANDIDATE_LABELS[index]}`,
      value: texts[index] ?? "",
      autocapitalize: "off",
      spellcheck: false,
    });
    input.addEventListener("input", () => {
      texts[index] = input.value;
      updatePlaceholders();
    });
    return input;
  });

  /** Show the expected format in candidate A, and the value inherited from A in the other candidates. */
  function updatePlaceholders() {
    for (const [index, input] of inputElements.entries()) {
      input.placeholder = index === 0 ? PLACEHOLDERS_BY_VALUE_TYPE[valueType] : (texts[0] ?? "");
    }
  }

  updatePlaceholders();
  // Allow a long name to wrap after each dot or underscore.
  const nameNodes = name.split(/(?<=[._])/).flatMap((segment) => [segment, createHtml("wbr")]);
  const inputCells = inputElements.map((input) => createHtml("td", {}, input));
  return createHtml("tr", {}, createHtml("th", { scope: "row" }, ...nameNodes), ...inputCells);
}
