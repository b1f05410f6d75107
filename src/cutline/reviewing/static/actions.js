// Runs one action at a time, so that a double click or a repeated key acts once.
import {getElement, showText} from "./dom.js";

// The longest interval that systems treat as a double click by default.
const DOUBLE_INPUT_MS = 500;
// However long an action took, what it put on the page must be visible for this long.
const MIN_VISIBLE_MS = 250;

let runningAction = null;

export const isBusy = () => runningAction !== null;

export const showError = error => showText(getElement("error"), error.message);

/**
 * Run `action`, unless another is running. With `coolsDown`, input stays blocked until a second
 * press can no longer be an accident. `action` may return a function to call at that moment.
 */
export function runExclusively(action, {coolsDown = true} = {}) {
  if (!runningAction) runningAction = runAction(action, coolsDown).finally(() => runningAction = null);
}

/** Like `runExclusively`, for input that is never an accident and must not be dropped. */
export async function runWhenIdle(action, options) {
  while (runningAction) await runningAction;
  runExclusively(action, options);
}

async function runAction(action, coolsDown) {
  const startTime = performance.now();
  showText(getElement("error"), "");
  setAnswersDisabled(true);
  try {
    const onReady = await action();
    const remainingMs = Math.max(startTime + DOUBLE_INPUT_MS - performance.now(), MIN_VISIBLE_MS);
    if (coolsDown) await new Promise(resolve => setTimeout(resolve, remainingMs));
    onReady?.();
  } catch (error) {
    showError(error);
  }
  setAnswersDisabled(false);
}

function setAnswersDisabled(isDisabled) {
  for (const main of document.querySelectorAll("main")) main.ariaBusy = isDisabled;
  for (const element of document.querySelectorAll("footer, #choices, #finished, #grid-summary")) {
    element.ariaDisabled = isDisabled;
  }
}

/** The second click of a double click is ignored, however slow the rater's setting for it. */
export function onSingleClick(element, handler) {
  element.addEventListener("click", event => event.detail > 1 || handler());
}
