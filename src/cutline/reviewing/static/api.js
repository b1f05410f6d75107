// Requests to the review server. Every failure becomes an error whose message is for the rater.
import {getElement} from "./dom.js";

export const fingerprint = getElement("header").dataset.fingerprint;

const LINK_MESSAGE = "This link does not open the review. Use the whole link that was shown when the review was started.";
const MESSAGES_BY_STATUS = {401: LINK_MESSAGE, 403: LINK_MESSAGE, 413: "That is too much text to save at once."};
const OFFLINE_MESSAGE = "The review is not responding. What you typed is kept here: try again once it is running.";

async function sendRequest(path, options) {
  const headers = {"X-Review": fingerprint};
  if (location.hash) headers.Authorization = "Bearer " + location.hash.slice(1);
  const response = await fetch("api/" + path, {...options, headers}).catch(() => {
    throw Error(OFFLINE_MESSAGE);
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  const detail = typeof body.detail === "string" ? body.detail : "Something went wrong. Try again.";
  throw Object.assign(Error(MESSAGES_BY_STATUS[response.status] ?? detail), {body});
}

export function getRater() {
  const name = getElement("rater").value.trim();
  if (!name) throw Error("Enter your name first.");
  return name;
}

/** The name is read for each request, so an answer belongs to the name that is on the page. */
export async function post(path, body = {}) {
  const replaceLoneSurrogates = (_, value) => typeof value === "string" ? value.toWellFormed() : value;
  const json = JSON.stringify({rater: getRater(), ...body}, replaceLoneSurrogates);
  return (await sendRequest(path, {method: "POST", body: json})).json();
}

/** Return an object URL, since an `img` element cannot send the access key. */
export async function fetchImage(index, size, signal) {
  return URL.createObjectURL(await (await sendRequest(`images/${index}/${size}`, {signal})).blob());
}
