// Create and update DOM elements. A string always becomes a text node and is never parsed as markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

/** Set `attributes` on `element` and append `children`, skipping falsy children. Return `element`. */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

export const findElement = (selector) => document.querySelector(selector);

export const createHtml = (tag, attributes = {}, ...children) =>
  populateElement(document.createElement(tag), attributes, children);

export const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);

/** Create an <svg> element. Its viewBox lets it shrink with its container until the next render. */
export const createSvgRoot = (width, height, attributes, ...children) =>
  createSvg("svg", { width, height, viewBox: `0 0 ${width} ${height}`, ...attributes }, ...children);

/** Split `message` into strings and <code> elements. Text in backticks becomes a <code> element. */
export const parseInlineCode = (message) =>
  // `split` puts the captured text at the odd indices.
  message.split(/`([^`]+)`/).map((text, index) => (index % 2 ? createHtml("code", {}, text) : text));

/** Replace the children of `parent` only if they differ, so that a text selection survives a refresh. */
export function updateChildren(parent, ...children) {
  const updatedParent = populateElement(parent.cloneNode(), {}, children);
  if (!updatedParent.isEqualNode(parent)) parent.replaceChildren(...updatedParent.childNodes);
}
