// Starts the page, switches between its views, and polls the server.
import {isBusy, runWhenIdle, showError} from "./actions.js";
import {fingerprint, getRater} from "./api.js";
import {focusCard} from "./cards.js";
import {formatCount, formatNumber, getElement, showText} from "./dom.js";
import "./export_dialog.js";
import {handleGridKey, openGrid} from "./grid_view.js";
import {onProgress, refreshProgress} from "./progress.js";
import "./replace_dialog.js";
import {changeRater, getCurrentIndex, handleSingleViewKey, openItem, refreshItem, startTask} from "./single_view.js";
import {listUnsavedIndices} from "./unsaved.js";

const POLL_INTERVAL_MS = 1500;
const TASK_KEY = "task:" + fingerprint;

let mode = null, view = null, pollError = null;
// The entry that was opened from the grid. Saving it returns there.
let editedCardIndex = null;

function showView(name) {
  view = name;
  for (const id of ["single", "grid", "welcome"]) getElement(id).hidden = id !== name;
  getElement("toggle-grid").textContent = name === "grid" ? "Editor" : "Grid";
}

async function start() {
  localStorage.rater = getRater();
  sessionStorage[TASK_KEY] = mode = getElement("mode").value;
  editedCardIndex = null;
  getElement("start").hidden = true;
  getElement("tools").hidden = getElement("progress").hidden = mode !== "correct";
  showView("single");
  if (mode === "correct") refreshProgress().catch(showError);
  return startTask(mode, handleAnswer);
}

/** Return a function if the answer leads somewhere other than the next question. */
async function handleAnswer() {
  if (mode === "correct") refreshProgress().catch(() => {}); // the next poll reports a failure
  if (editedCardIndex !== getCurrentIndex()) return undefined;
  await showGrid();
  return () => {};
}

async function showGrid() {
  await openGrid(index => runWhenIdle(() => {
    editedCardIndex = index;
    return showSingle(index);
  }));
  showView("grid");
  focusCard(editedCardIndex);
  editedCardIndex = null;
}

function showSingle(index) {
  showView("single");
  return openItem(index);
}

function showUnsavedCount() {
  const indices = listUnsavedIndices().filter(index => view === "grid" || index !== getCurrentIndex());
  showText(getElement("open-unsaved"), indices.length ? formatCount(indices.length, "unsaved edit") : "");
  getElement("open-unsaved").onclick = () => runWhenIdle(() => showSingle(indices[0]));
}

async function poll() {
  const isNameSettled = getElement("rater").value.trim() === localStorage.rater;
  if (mode === "correct" && !isBusy() && (isNameSettled || document.activeElement !== getElement("rater"))) {
    try {
      await Promise.all([refreshProgress(), view === "single" && refreshItem()]);
      if (pollError?.message === getElement("error").textContent) showText(getElement("error"), "");
    } catch (error) {
      showError(pollError = error);
    }
  }
  setTimeout(poll, POLL_INTERVAL_MS);
}

onProgress(({left}) => {
  showUnsavedCount();
  if (view === "grid") getElement("status").textContent = `${formatNumber(left)} left`;
});

getElement("start-form").onsubmit = event => {
  event.preventDefault();
  runWhenIdle(start);
};
getElement("mode").onchange = () => getElement("start-form").requestSubmit();
getElement("rater").onchange = async () => {
  if (!mode || !getElement("rater").value.trim()) return;
  localStorage.rater = getRater();
  await changeRater().catch(showError);
};
getElement("toggle-grid").onclick = () => runWhenIdle(() => view === "grid" ? showSingle() : showGrid(), {coolsDown: false});

for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();

document.addEventListener("keydown", event => {
  // Safari ends a composition before the Enter that confirms it, which then has only this key code.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (!mode || isComposing || event.target.closest("#start-form, dialog")) return;
  if (event.key === "Escape" && mode === "correct" && !event.target.closest("#filters")) getElement("toggle-grid").click();
  else if (view === "grid") handleGridKey(event);
  else handleSingleViewKey(event);
});

getElement("rater").value = localStorage.rater ?? "";
if (sessionStorage[TASK_KEY]) {
  getElement("mode").value = sessionStorage[TASK_KEY];
  getElement("start-form").requestSubmit();
}
poll();
