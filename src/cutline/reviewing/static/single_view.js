// Shows one question at a time, and moves between questions.
import {isBusy, onSingleClick, runExclusively} from "./actions.js";
import {fetchImage, fingerprint, getRater, post} from "./api.js";
import {clearChoices, findChoiceButton, showChoices} from "./choices.js";
import {formatCount, formatNumber, getElement, showText} from "./dom.js";
import {focusEditor, isAwaitingDraft, offerDraft, saveEntry, showEntry} from "./editor.js";
import {Trail} from "./trail.js";

// Identifies this tab, which holds the lease on the caption that it shows.
const client = sessionStorage.client ??= Math.random().toString(36).slice(2);
const POSITION_KEY = "position";

let mode, trail, item, onAnswer;

const getPath = action => (mode === "correct" ? "corrections/" : `questions/${mode}/`) + action;
const requestItem = index => post(getPath("open"), {client, index, skipped: [...trail.skipped]});
const describeTask = () => [fingerprint, mode, getRater().toLowerCase()].join();

export const getCurrentIndex = () => item?.index;

/** Start `newMode` at the question that this tab showed before a reload, or else at the next. */
export async function startTask(newMode, answerCallback) {
  [mode, onAnswer] = [newMode, answerCallback];
  item = null;
  getElement("question").hidden = true;
  trail = new Trail(await post(getPath("history")));
  const position = JSON.parse(sessionStorage.getItem(POSITION_KEY));
  return position?.task === describeTask() ? openItem(position.index).catch(() => openItem()) : openItem();
}

/** Give the question on the page to the new rater, with that rater's history behind it. */
export async function changeRater() {
  const history = await post(getPath("history"));
  trail = new Trail(history);
  trail.moveTo(item?.index);
  updateNavigation();
  if (!isBusy()) await refreshItem();
}

/** Show the question at `index`, or else the next. Return a function that announces it. */
export async function openItem(index) {
  let response = await requestItem(index);
  if (!response.item && trail.skipped.size) {
    trail.skipped.clear();
    response = await requestItem();
  }
  await showImage(response.item);
  item = response.item;
  if (item && index === undefined) trail.append(item.index);
  else trail.moveTo(item?.index);
  showItem();
  showFinished(response);
  updateNavigation();
  return () => showRemainingCount(response);
}

/** Renew the lease, and show a draft or a question that has become available. */
export async function refreshItem() {
  const polledItem = item;
  const response = await requestItem(item?.index);
  if (isBusy() || item !== polledItem) return;
  showRemainingCount(response);
  if (!response.item) showFinished(response);
  else if (!item) runExclusively(() => openItem(response.item.index));
  else if (mode !== "correct") return;
  else if (isAwaitingDraft() && !response.item.awaitsDraft) runExclusively(() => showEntry(item = response.item));
  else offerDraft(response.item);
}

async function showImage(newItem) {
  const image = getElement("image");
  let url = "", message = "";
  try {
    if (newItem) url = await fetchImage(newItem.image, "large");
  } catch (error) {
    message = error.message;
  }
  URL.revokeObjectURL(image.src);
  Object.assign(image, {src: url, hidden: !url});
  showText(getElement("image-error"), message);
}

function showItem() {
  const isCorrection = mode === "correct";
  getElement("question").hidden = !item;
  getElement("editor").hidden = !isCorrection;
  getElement("save").hidden = !isCorrection || !item;
  const keys = isCorrection ? "Enter saves · Shift+Enter adds a line" : "Press a key to answer";
  getElement("help").textContent = item ? `${keys} · Page Down skips · Page Up goes back` : "";
  clearChoices();
  if (!item) return;
  scrollTo(0, 0);
  if (isCorrection) {
    showEntry(item);
    focusEditor();
  } else {
    const {index, captions} = item;
    showChoices(mode, item, value => submit(() => post(getPath("answer"), {index, captions, value})));
    document.activeElement.blur();
  }
}

function showFinished({item: nextItem, left, held = []}) {
  getElement("finished").hidden = Boolean(nextItem);
  const names = new Intl.ListFormat("en").format(new Set(held.map(lease => lease.rater)));
  getElement("finished").firstChild.textContent = left
    ? `${formatCount(left, "caption")} ${left === 1 ? "is" : "are"} still outstanding${names && ", with " + names}.`
    : "All done.";
  getElement("take-over").hidden = !held.length;
  getElement("take-over").dataset.index = held[0]?.index;
}

function showRemainingCount({left}) {
  getElement("status").textContent = `${formatNumber(left)} left`;
}

function updateNavigation() {
  sessionStorage.setItem(POSITION_KEY, JSON.stringify(item && {task: describeTask(), index: item.index}));
  getElement("back").disabled = trail.previous === undefined;
  getElement("skip").disabled = !item;
  getElement("skip").textContent = trail.next === undefined ? "Skip" : "Next";
  getElement("latest").hidden = trail.next === undefined;
}

function submit(saveAnswer) {
  if (!item) return;
  runExclusively(async () => {
    await saveAnswer();
    trail.skipped.delete(item.index);
    return await onAnswer() ?? openItem(trail.next);
  });
}

function goBack() {
  if (trail.previous !== undefined) runExclusively(() => openItem(trail.previous), {coolsDown: false});
}

function goForward() {
  if (!item) return;
  runExclusively(() => {
    if (trail.next === undefined) trail.skipped.add(item.index);
    return openItem(trail.next);
  }, {coolsDown: false});
}

export function handleSingleViewKey(event) {
  const isSaveKey = event.key === "Enter" && !event.shiftKey && mode === "correct" && !event.target.closest("button");
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  const choice = !hasModifier && item && findChoiceButton(event.key);
  const navigate = !hasModifier && {PageUp: goBack, PageDown: goForward}[event.key];
  if (!(isSaveKey || choice || navigate)) return;
  event.preventDefault();
  if (navigate) navigate();
  else if (event.repeat) return;
  else if (choice) choice.click();
  else submit(saveEntry);
}

getElement("back").onclick = goBack;
getElement("skip").onclick = goForward;
getElement("latest").onclick = () => runExclusively(() => openItem());
onSingleClick(getElement("save"), () => submit(saveEntry));
onSingleClick(getElement("take-over"), () => runExclusively(() => openItem(Number(getElement("take-over").dataset.index))));
