// The page defines `images`, `neighbors` and `colors`. The last two have one entry per model.
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const scatterPlots = selectAll(".points").map(points => points.closest("figure"));
const tooltip = document.getElementById("tooltip"), neighborPanel = document.getElementById("neighbors");

for (const thumbnail of selectAll(".thumbnail")) thumbnail.firstChild.src = images[thumbnail.dataset.index].source;

document.getElementById("coloring").onchange = ({target: {selectedIndex}}) => {
  scatterPlots.forEach((plot, panelIndex) => {
    selectAll(".points circle", plot).forEach((point, index) => point.setAttribute("fill", colors[panelIndex][selectedIndex][index]));
    selectAll(".legend", plot).forEach((legend, index) => legend.setAttribute("display", index === selectedIndex ? "inline" : "none"));
  });
};

function showTooltip({target}) {
  const element = target.closest("[data-index]");
  tooltip.hidden = !element;
  if (!element) return;
  const {name, caption, source} = images[element.dataset.index];
  tooltip.querySelector("small").textContent = name;
  tooltip.querySelector("span").textContent = caption;
  tooltip.firstChild.src = source;
  const bounds = element.getBoundingClientRect();
  const fitsRight = bounds.right + tooltip.offsetWidth + 10 < innerWidth;
  tooltip.style.left = Math.max(0, fitsRight ? bounds.right + 10 : bounds.left - tooltip.offsetWidth - 10) + "px";
  tooltip.style.top = Math.max(0, Math.min(bounds.top, innerHeight - tooltip.offsetHeight)) + "px";
}

// The panel floats over the page, so that the clicked image stays where it is.
function showNeighbors({target}) {
  const queryIndex = target.closest("[data-index]")?.dataset.index;
  if (queryIndex === undefined) return;
  scatterPlots.forEach((plot, panelIndex) => {
    for (const point of selectAll(".points circle", plot)) point.classList.toggle("selected", point.dataset.index === queryIndex);
    selectAll(".strip", neighborPanel)[panelIndex].replaceChildren(...[queryIndex, ...neighbors[panelIndex][queryIndex]].map((index, rank) => {
      const thumbnail = Object.assign(document.createElement("button"), {className: rank ? "thumbnail" : "thumbnail outlined"});
      thumbnail.dataset.index = index;
      thumbnail.append(Object.assign(new Image(), {alt: images[index].name, src: images[index].source}));
      return thumbnail;
    }));
  });
  neighborPanel.querySelector("p").textContent = `Images like ${images[queryIndex].name}`;
  neighborPanel.hidden = false;
  tooltip.hidden = true;
}

function showAttention({target: word}) {
  if (!word.matches("[data-weights]")) return;
  const figure = word.closest(".attention");
  const [weights, copyFractions] = [word.dataset.weights, word.dataset.copyFractions].map(text => text.split(" ").filter(Boolean).map(Number));
  const maxWeight = Math.max(...weights, 1e-3), regionCount = weights.length - copyFractions.length;
  for (const span of selectAll("span", figure)) span.classList.toggle("selected", span === word);
  selectAll("rect", figure).forEach((box, index) => {
    box.setAttribute("fill-opacity", 0.65 * weights[index] / maxWeight);
    box.setAttribute("stroke-opacity", copyFractions[index - regionCount] ?? 0);
  });
}

for (const eventType of ["mouseover", "focusin"]) {
  document.body.addEventListener(eventType, showTooltip);
  document.body.addEventListener(eventType, showAttention);
}
document.body.addEventListener("click", showNeighbors);
document.getElementById("close-neighbors").onclick = () => neighborPanel.hidden = true;
document.addEventListener("keydown", ({key}) => neighborPanel.hidden ||= key === "Escape");
