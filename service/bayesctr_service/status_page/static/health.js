// Render the health check results at the top of the page.

import { createHtml, findElement, parseInlineCode, updateChildren } from "./dom.js";

/** Render `results`, which are in order of decreasing severity. The first result sets the document title. */
export function renderHealth(results) {
  const [primaryResult] = results;
  const card = findElement("#health");
  document.title = `${primaryResult.title} · bayesctr`;
  card.className = `card ${primaryResult.level}`; // `level` is the JSON key of the severity.
  updateChildren(card, ...results.map(createResultElement));
}

function createResultElement({ level: severity, title, reason }, index) {
  return createHtml(
    "div",
    { class: `health-result ${severity}` },
    createHtml(index === 0 ? "h1" : "h2", {}, title),
    createHtml("p", {}, ...parseInlineCode(reason)),
  );
}
