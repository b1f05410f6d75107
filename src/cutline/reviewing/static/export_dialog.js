// Exports the dataset.
import {post} from "./api.js";
import {formatCount, formatNumber, getElement} from "./dom.js";
import {onProgress} from "./progress.js";
import {listUnsavedIndices} from "./unsaved.js";

const dialog = getElement("export-dialog"), result = getElement("export-result");

function describeExport({counts, missing_names: missingNames}) {
  const sources = ["human", "confirmed", "machine"].filter(source => counts[source]);
  const written = sources.map(source => `${formatNumber(counts[source])} ${source}`).join(", ");
  const missing = missingNames.length
    ? ` ${formatCount(missingNames.length, "image")} could not be found, such as ${missingNames[0]}.`
    : "";
  return (written ? `Written: ${written}.` : "Nothing was written, as no image has a caption yet.") + missing;
}

onProgress(progress => {
  getElement("export-directory").textContent = progress.export.directory;
  if (!dialog.open) getElement("include-drafts").checked = progress.export.includeDrafts;
});

getElement("open-export").onclick = () => {
  const unsavedCount = listUnsavedIndices().length;
  result.textContent = unsavedCount ? `You have ${formatCount(unsavedCount, "unsaved edit")}, which will be left out.` : "";
  dialog.showModal();
};

getElement("export-form").onsubmit = async event => {
  event.preventDefault();
  getElement("export").disabled = true;
  result.textContent = "Writing…";
  result.textContent = await post("export", {include_drafts: getElement("include-drafts").checked})
    .then(describeExport, error => error.message);
  getElement("export").disabled = false;
};
