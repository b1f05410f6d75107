// Text that was typed and not saved. It outlasts a reload, a closed tab and a restart of the server.
import {fingerprint} from "./api.js";

const PREFIX = "unsaved:";

export const readUnsaved = entry => JSON.parse(localStorage.getItem(PREFIX + entry.key));

/** `edit` has the `text`, and the `proposal` and `previousText` that it started from. */
export function writeUnsaved(entry, edit) {
  localStorage.setItem(PREFIX + entry.key, JSON.stringify({...edit, fingerprint, index: entry.index}));
}

export const deleteUnsaved = entry => localStorage.removeItem(PREFIX + entry.key);

export function listUnsavedIndices() {
  return Object.keys(localStorage)
    .filter(key => key.startsWith(PREFIX))
    .map(key => JSON.parse(localStorage.getItem(key)))
    .filter(edit => edit.fingerprint === fingerprint)
    .map(edit => edit.index);
}
