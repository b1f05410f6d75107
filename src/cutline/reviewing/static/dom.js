// Element and text helpers. Text always enters the page as text nodes, never as markup.

export const getElement = id => document.getElementById(id);

export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Set the text of `element`, and hide it if there is none. */
export function showText(element, text) {
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

export const formatNumber = number => number.toLocaleString("en");

export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

export function showStatusBadge(element, {status, isReference, text}) {
  const unreviewedLabel = isReference ? "In the dataset" : text ? "Draft" : "No caption";
  element.textContent = {confirmed: "Accepted", corrected: "Corrected"}[status] ?? unreviewedLabel;
  element.dataset.status = status;
}

export function debounce(callback, delayMs) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(callback, delayMs);
  };
}
