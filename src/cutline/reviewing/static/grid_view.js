// The grid: its filters and pages, accepting the selection, and undo.
import {onSingleClick, runExclusively, showError} from "./actions.js";
import {post} from "./api.js";
import {getSelectedTexts, showCards} from "./cards.js";
import {createElement, debounce, formatCount, formatNumber, getElement} from "./dom.js";
import {onProgress, refreshProgress} from "./progress.js";

const form = getElement("filters");
let page = 0, searchCount = 0, lastBatch = null, onEdit;
// The cards do not change by themselves, since a rater may be reading or selecting them.
let draftCount = 0, displayedDraftCount = 0;

export const getFilter = () => Object.fromEntries(new FormData(form));

export async function openGrid(editCallback) {
  onEdit = editCallback;
  getElement("notice").textContent = "";
  if (!form.elements.column.length) await loadColumns();
  await refreshGrid();
}

export async function refreshGrid() {
  const searchNumber = ++searchCount;
  displayedDraftCount = draftCount;
  getElement("show-drafts").hidden = true;
  const result = await post("grid/search", {filter: getFilter(), page});
  if (searchNumber !== searchCount) return;
  page = result.page;
  showCards(result.cards, onEdit);
  getElement("match-count").textContent = result.count ? formatCount(result.count, "caption") : "No caption matches.";
  getElement("pages").hidden = result.pageCount === 1;
  getElement("page-number").textContent = `Page ${formatNumber(page + 1)} of ${formatNumber(result.pageCount)}`;
  getElement("previous-page").disabled = !page;
  getElement("next-page").disabled = page + 1 === result.pageCount;
}

export async function showBulkResult(message) {
  await Promise.all([refreshGrid(), refreshProgress()]);
  getElement("notice").textContent = message;
}

export function handleGridKey(event) {
  if (event.target.matches("input:not([type=checkbox]), select") || event.repeat) return;
  const isCommand = event.ctrlKey || event.metaKey;
  if (event.key === "/") form.elements.query.focus();
  else if (isCommand && event.key === "a") getElement("select-page").click();
  else if (isCommand && event.key === "Enter") getElement("accept").click();
  else if (isCommand && event.key === "z") getElement("undo").click();
  else return;
  event.preventDefault();
}

async function loadColumns() {
  const {column, value} = form.elements;
  const {columns, values} = await post("grid/columns", {column: column.value});
  if (!column.length) column.append(new Option("Any column", ""), ...columns.map(name => new Option(name, name)));
  column.hidden = !columns.length;
  value.hidden = !column.value;
  getElement("column-values").replaceChildren(...values.map(text => createElement("option", {value: text})));
}

function showPage(number) {
  page = number;
  refreshGrid().then(() => scrollTo(0, 0), showError);
}

onProgress(progress => {
  draftCount = progress.loop?.written_count ?? 0;
  getElement("show-drafts").hidden = draftCount === displayedDraftCount;
  lastBatch = progress.lastBatch;
  getElement("undo").hidden = !lastBatch;
  const verb = lastBatch?.action === "accept" ? "accepting" : "replacing in";
  getElement("undo").textContent = lastBatch ? `Undo ${verb} ${formatCount(lastBatch.count, "caption")}` : "";
});

form.onsubmit = event => event.preventDefault();
form.oninput = debounce(() => showPage(0), 150);
form.elements.column.onchange = () => {
  form.elements.value.value = "";
  loadColumns().catch(showError);
};
getElement("show-drafts").onclick = () => showPage(page);
getElement("previous-page").onclick = () => showPage(page - 1);
getElement("next-page").onclick = () => showPage(page + 1);
onSingleClick(getElement("accept"), () => runExclusively(async () => {
  const count = await post("grid/accept", {shown: getSelectedTexts()});
  await showBulkResult(`Accepted ${formatCount(count, "caption")}.`);
}));
onSingleClick(getElement("undo"), () => lastBatch && runExclusively(async () => {
  await post("grid/undo", {id: lastBatch.id});
  await showBulkResult("Undone.");
}));
