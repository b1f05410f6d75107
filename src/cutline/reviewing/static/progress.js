// The progress of the review: the acceptance rate, the background work, and the Retrain button.
import {onSingleClick, runWhenIdle} from "./actions.js";
import {post} from "./api.js";
import {formatCount, formatNumber, getElement, showText} from "./dom.js";
import {showDraftingState} from "./editor.js";

const listeners = [];

export const onProgress = listener => listeners.push(listener);

export async function refreshProgress() {
  const progress = await post("progress");
  const {total, left, acceptance: {accepted, of: recentCount}, loop} = progress;
  Object.assign(getElement("progress-bar"), {max: total, value: total - left});
  showText(getElement("acceptance"), recentCount
    ? `${Math.round(100 * accepted / recentCount)}% accepted unchanged (${accepted} of the last ${formatCount(recentCount, "draft")})`
    : "");
  showText(getElement("activity"), loop ? describeActivity(loop) : "");
  Object.assign(getElement("retrain"), {hidden: !loop, disabled: loop?.activity === "training"});
  getElement("loop-error").hidden = !loop?.error;
  getElement("loop-error").firstChild.textContent = loop?.error ?? "";
  getElement("resume").textContent = loop?.is_paused ? "Try again" : "Dismiss";
  showDraftingState(Boolean(loop) && !loop.is_paused);
  for (const listener of listeners) listener(progress);
}

function describeActivity({activity, undrafted_count: undraftedCount, retraining, is_paused: isPaused}) {
  if (activity === "training") return "Retraining. You can keep working.";
  const sentences = [];
  if (retraining) sentences.push(`Retrained on ${formatCount(retraining.image_count, "image")}.`);
  if (retraining && !retraining.is_usable) sentences.push("It needs more corrections to do well.");
  if (undraftedCount && !isPaused) sentences.push(`Drafting: ${formatNumber(undraftedCount)} to go.`);
  return sentences.join(" ");
}

for (const action of ["retrain", "resume"]) {
  onSingleClick(getElement(action), () => runWhenIdle(() => post(action).then(refreshProgress), {coolsDown: false}));
}
