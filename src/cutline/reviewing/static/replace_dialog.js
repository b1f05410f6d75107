// Find and replace. Only the changes of the preview on the page can be applied.
import {runWhenIdle} from "./actions.js";
import {post} from "./api.js";
import {createElement, debounce, formatCount, formatNumber, getElement} from "./dom.js";
import {getFilter, showBulkResult} from "./grid_view.js";

const dialog = getElement("replace-dialog"), form = getElement("replace-form");
const summary = getElement("replace-summary");
let previewId = null, editCount = 0;

function setPreviewId(id) {
  previewId = id;
  getElement("apply-replacement").disabled = !id;
}

async function refreshPreview() {
  const {find, replace, match_case: matchCase, whole_words: wholeWords} = form.elements;
  const replacement = {find: find.value, replace: replace.value, match_case: matchCase.checked, whole_words: wholeWords.checked};
  const editNumber = editCount;
  try {
    const {id, count, examples} = await post("grid/preview", {filter: getFilter(), replacement});
    if (editNumber !== editCount) return;
    setPreviewId(count ? id : null);
    const limit = count > examples.length ? ` The first ${formatNumber(examples.length)} are shown.` : "";
    summary.textContent = replacement.find ? `${formatCount(count, "caption")} will change.${limit}` : "";
    getElement("replace-preview").replaceChildren(...examples.map(example => createExample(example, replacement.replace)));
  } catch (error) {
    summary.textContent = error.message;
  }
}

/** `parts` has the matches at its odd indices. */
function createExample({name, parts}, replacementText) {
  const nodes = parts.flatMap((part, index) =>
    index % 2 ? [createElement("del", {}, part), createElement("ins", {}, replacementText)] : part);
  return createElement("li", {dir: "auto"}, ...nodes, " ", createElement("small", {className: "muted"}, name));
}

const schedulePreview = debounce(refreshPreview, 200);

function invalidatePreview() {
  editCount++;
  setPreviewId(null);
  schedulePreview();
}

form.oninput = invalidatePreview;
form.onsubmit = event => {
  event.preventDefault();
  const id = previewId;
  if (!id) return;
  setPreviewId(null);
  summary.textContent = "Replacing…";
  runWhenIdle(async () => {
    const count = await post("grid/replace", {id}).finally(() => dialog.close());
    await showBulkResult(`Changed ${formatCount(count, "caption")}.`);
  });
};
getElement("open-replace").onclick = () => {
  dialog.showModal();
  invalidatePreview();
};
