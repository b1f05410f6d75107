// The caption editor of the Correct task.
import {post} from "./api.js";
import {createElement, getElement, showStatusBadge, showText} from "./dom.js";
import {deleteUnsaved, readUnsaved, writeUnsaved} from "./unsaved.js";

const textArea = getElement("correction");
const isTouchScreen = matchMedia("(pointer: coarse)").matches;

let entry;
// What the text started from: the draft that the rater was given, and the caption on the server.
let proposal, previousText;

// A text area turns every line ending into a line feed.
const hasChanges = () => textArea.value !== entry.text.replace(/\r\n?/g, "\n");

export function showEntry(newEntry) {
  entry = newEntry;
  const unsaved = readUnsaved(entry);
  ({proposal, previousText} = unsaved ?? {proposal: entry.proposal, previousText: entry.text});
  textArea.value = unsaved?.text ?? entry.text;
  showStatusBadge(getElement("entry-status"), entry);
  getElement("entry-name").textContent = entry.name + (entry.reviewer ? ` · by ${entry.reviewer}` : "");
  getElement("reasons").replaceChildren(...entry.reasons.map(reason => createElement("li", {className: "warning"}, reason)));
  getElement("columns").replaceChildren(...entry.columns.flatMap(([name, value]) => [
    createElement("dt", {}, name),
    createElement("dd", {dir: "auto"}, value),
  ]));
  showList("other-captions", entry.otherCaptions.map(text => [createElement("span", {dir: "auto"}, text)]));
  showVersions();
  recordEdit();
}

/** List a newer draft beside the text, which never changes while a rater reads it. */
export function offerDraft({text, status}) {
  if (status !== "unreviewed" || ["", entry.text, ...entry.otherDrafts].includes(text)) return;
  entry.otherDrafts.unshift(text);
  showVersions();
}

function showVersions() {
  showList("other-drafts", entry.otherDrafts.map(text => [
    createElement("span", {dir: "auto"}, text),
    createElement("button", {className: "link", onclick: () => useVersion(text)}, "Use"),
  ]));
}

/** On a touch screen, focus would cover the image with the keyboard. */
export function focusEditor() {
  if (isTouchScreen) getElement("rater").blur();
  else textArea.focus({preventScroll: true});
}

export const isAwaitingDraft = () => entry.awaitsDraft && !textArea.value;

export function showDraftingState(isDrafting) {
  textArea.placeholder = isDrafting ? "A draft is on its way. You can also write the caption now." : "Write the caption";
}

export async function saveEntry() {
  const text = textArea.value;
  try {
    await post("corrections/save", {index: entry.index, proposal, previous_text: previousText, text});
  } catch (error) {
    previousText = error.body?.currentText ?? previousText;
    throw error;
  }
  entry = {...entry, text};
  previousText = text;
  recordEdit();
}

function showList(id, rows) {
  getElement(id).hidden = !rows.length;
  getElement(id).querySelector("ul").replaceChildren(...rows.map(row => createElement("li", {}, ...row)));
}

/** Insert as typing does, so that the browser's undo brings the earlier text back. */
function insertText(text) {
  textArea.focus();
  document.execCommand(text ? "insertText" : "delete", false, text);
}

function useVersion(text) {
  proposal = text;
  textArea.select();
  insertText(text);
}

function recordEdit() {
  const isChanged = hasChanges();
  if (isChanged) writeUnsaved(entry, {text: textArea.value, proposal, previousText});
  else deleteUnsaved(entry);
  showText(getElement("editor-note"), isChanged ? "Not saved yet." : "");
  getElement("revert").hidden = !isChanged;
}

textArea.addEventListener("input", recordEdit);
getElement("line-break").onclick = () => insertText("\n");
getElement("revert").onclick = () => {
  useVersion(entry.text);
  [proposal, previousText] = [entry.proposal, entry.text];
};
