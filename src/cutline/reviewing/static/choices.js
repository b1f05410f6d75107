// The answer buttons of the Rate, Compare and Quiz tasks.
import {onSingleClick} from "./actions.js";
import {createElement, getElement, showText} from "./dom.js";

const RATING_LABELS = ["Wrong", "Mostly wrong", "Partly right", "Mostly right", "Right"];
const CLASS_KEYS = "1234567890abcdefghijklmnopqrstuvwxyz";

/** Return the key, label and value of each choice. */
function listChoices(mode, captions) {
  if (mode === "rate") return RATING_LABELS.map((label, index) => [index + 1, label, index + 1]);
  if (mode === "compare") return [[1, captions[0], 1], [0, "About the same", 0], [2, captions[1], 2]];
  return captions.map((name, index) => [CLASS_KEYS[index] ?? "", name, name]);
}

export function showChoices(mode, question, onChoose) {
  showText(getElement("caption"), mode === "rate" ? question.captions[0] : "");
  getElement("choices").dataset.mode = mode;
  getElement("choices").replaceChildren(...listChoices(mode, question.captions).map(([key, label, value]) => {
    const button = createElement(
      "button",
      {ariaPressed: value === question.value},
      createElement("kbd", {}, key),
      createElement("span", {dir: "auto"}, label),
    );
    button.dataset.key = key;
    onSingleClick(button, () => onChoose(value));
    return button;
  }));
}

export function clearChoices() {
  showText(getElement("caption"), "");
  getElement("choices").replaceChildren();
}

export const findChoiceButton = key => [...getElement("choices").children].find(button => button.dataset.key === key);
