// The cards of the grid: their thumbnails, their selection, and moving among them by keyboard.
import {fetchImage} from "./api.js";
import {createElement, getElement, showStatusBadge} from "./dom.js";

const list = getElement("cards");
let thumbnailRequests = new AbortController(), lastToggledBox = null;

// Only the visible thumbnails are requested, so that an answer does not queue behind the rest.
const observer = new IntersectionObserver(records => {
  for (const {target: image} of records.filter(record => record.isIntersecting)) {
    observer.unobserve(image);
    fetchImage(image.dataset.index, "small", thumbnailRequests.signal)
      .then(url => image.src = url, () => image.alt = "This image cannot be opened");
  }
}, {rootMargin: "300px"});

const listSelectableBoxes = () => [...list.querySelectorAll("input:enabled")];

/** Return the text that each selected card shows, by entry index. */
export const getSelectedTexts = () => Object.fromEntries(
  listSelectableBoxes().filter(box => box.checked).map(box => [box.card.index, box.card.text]),
);

export function showCards(cards, onEdit) {
  const selectedTexts = getSelectedTexts();
  observer.disconnect();
  thumbnailRequests.abort();
  thumbnailRequests = new AbortController();
  for (const image of list.querySelectorAll("img")) URL.revokeObjectURL(image.src);
  list.replaceChildren(...cards.map(card => createCard(card, selectedTexts[card.index] === card.text, onEdit)));
  updateSelectionControls();
}

export function focusCard(index) {
  list.querySelector(`[data-entry="${index}"] button`)?.focus();
}

function createCard(card, isSelected, onEdit) {
  const element = getElement("card-template").content.firstElementChild.cloneNode(true);
  const isSelectable = card.status === "unreviewed" && Boolean(card.text);
  element.dataset.entry = card.index;
  Object.assign(element.querySelector("input"), {
    card,
    checked: isSelected && isSelectable,
    disabled: !isSelectable,
    ariaLabel: `Select ${card.name}`,
  });
  Object.assign(element.querySelector("button"), {textContent: card.text || "Write a caption", onclick: () => onEdit(card.index)});
  element.querySelector("small").textContent = card.name;
  showStatusBadge(element.querySelector(".badge"), card);
  element.append(...card.reasons.map(reason => createElement("p", {className: "warning"}, reason)));
  const image = element.querySelector("img");
  image.dataset.index = card.image;
  observer.observe(image);
  return element;
}

function updateSelectionControls() {
  const boxes = listSelectableBoxes(), count = boxes.filter(box => box.checked).length;
  Object.assign(getElement("accept"), {disabled: !count, textContent: count ? `Accept ${count}` : "Accept"});
  Object.assign(getElement("select-page"), {
    disabled: !boxes.length,
    checked: count > 0 && count === boxes.length,
    indeterminate: count > 0 && count < boxes.length,
  });
}

getElement("select-page").onchange = ({target}) => {
  for (const box of listSelectableBoxes()) box.checked = target.checked;
  updateSelectionControls();
};

list.addEventListener("click", ({target, shiftKey}) => {
  if (!target.matches("input")) return;
  const boxes = listSelectableBoxes();
  if (shiftKey && boxes.includes(lastToggledBox)) {
    const [start, end] = [lastToggledBox, target].map(box => boxes.indexOf(box)).sort((a, b) => a - b);
    for (const box of boxes.slice(start, end + 1)) box.checked = target.checked;
  }
  lastToggledBox = target;
  updateSelectionControls();
});

list.addEventListener("keydown", event => {
  const card = event.target.closest(".card"), cards = [...list.children];
  const columnCount = cards.filter(other => other.offsetTop === cards[0].offsetTop).length;
  const offset = {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount}[event.key];
  if (offset) cards[cards.indexOf(card) + offset]?.querySelector("button").focus();
  else if (event.key === " " && event.target.matches("button")) card.querySelector("input").click();
  else return;
  event.preventDefault();
});
