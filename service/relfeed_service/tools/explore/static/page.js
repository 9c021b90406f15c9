// The page's state and event handlers. The URL fragment is the key of the open search, so reload and Back work.

import {
  MISSING_IMAGE_URL,
  formatCount,
  getElement,
  renderAnswerButtons,
  renderGallery,
  renderSavedSearches,
  renderSearch,
} from "./render.js";
import { enqueueAction, enqueueTask, sendRequest } from "./requests.js";

const LABELS_BY_KEY = { y: "relevant", n: "irrelevant", s: "skipped", c: "cleared" };
const OFFSETS_BY_KEY = { arrowleft: -1, arrowright: 1 };

const viewer = getElement("viewer");
const deleteDialog = getElement("delete-dialog");
const methodMenu = getElement("method");

let gallery = null;
let search = null; // the server's latest description of the open search
let pageCount = 1;
let questionIndex = 0; // of the question that a key answers
let isStartingSearch = false;
let isRefreshQueued = false;
let isMenuUsedByPointer = false;

// Navigation

async function loadGallery() {
  const parameters = new URLSearchParams({ name: getElement("filter").value, pages: pageCount });
  gallery = await sendRequest("GET", `gallery?${parameters}`);
  renderGallery(gallery);
}

async function loadSavedSearches() {
  renderSavedSearches(await sendRequest("GET", "searches"));
}

async function loadLocation() {
  const key = encodeURIComponent(location.hash.slice(1));
  [search, pageCount] = [null, 1];
  viewer.close();
  try {
    await loadGallery();
    if (key) search = await sendRequest("GET", `searches/${key}`);
  } finally {
    if (gallery && !search) await loadSavedSearches();
    getElement("start-page").hidden = Boolean(search) || !gallery;
    getElement("search").hidden = getElement("tools").hidden = !search;
    for (const id of ["questions", "answers", "results"]) getElement(id).replaceChildren();
    scrollTo(0, 0);
  }
  if (search) showSearch(findUnansweredIndex(0));
}

function startSearch(path, body) {
  if (isStartingSearch) return;
  isStartingSearch = true;
  enqueueAction(async () => {
    try {
      if (body.size > gallery.max_upload_bytes) throw new Error(`That file is over ${gallery.max_upload_bytes >> 20} MiB.`);
      history.pushState(null, "", `#${(await sendRequest("POST", path, body)).key}`);
      await loadLocation();
    } finally {
      isStartingSearch = false;
    }
  });
}

function uploadFile(file) {
  if (file) startSearch(`uploads?${new URLSearchParams({ name: file.name })}`, file);
}

// The open search

function findUnansweredIndex(startIndex) {
  const indices = search.questions.flatMap((card, index) => (card.label ? [] : [index]));
  return indices.find((index) => index >= startIndex) ?? indices[0] ?? startIndex;
}

function showSearch(newQuestionIndex = questionIndex) {
  const previousFocus = document.activeElement;
  const hasQuestionFocus = previousFocus.matches(".question");
  questionIndex = newQuestionIndex;
  renderSearch(search, questionIndex, pageCount);
  const isFocusLost = previousFocus !== document.body && document.activeElement === document.body;
  if (hasQuestionFocus || isFocusLost || previousFocus.disabled) focusQuestion();
}

function focusQuestion() {
  (getElement("questions").children[questionIndex] ?? getElement("undo")).focus({ preventScroll: true });
}

async function updateSearch(method, action, body) {
  if (!search) return;
  const getQuestionIds = () => search.questions.map((card) => card.id).join();
  const previousQuestionIds = getQuestionIds();
  try {
    search = await sendRequest(method, `searches/${search.key}${action}?pages=${pageCount}`, body);
  } finally {
    const hasNewQuestions = action === "/undo" || getQuestionIds() !== previousQuestionIds;
    showSearch(hasNewQuestions ? findUnansweredIndex(0) : questionIndex);
  }
}

// Shows the answer on its question at once, and reverts that if the request fails.
async function submitAnswer(card, label) {
  if (!search || !card) return;
  const [previousSearch, previousIndex] = [search, questionIndex];
  const applyLabel = (question) => (question.id === card.id ? { ...question, label: label === "cleared" ? null : label } : question);
  search = { ...search, questions: search.questions.map(applyLabel) };
  showSearch(findUnansweredIndex(questionIndex));
  try {
    await updateSearch("POST", "/answer", { id: card.id, label });
  } catch (error) {
    search = previousSearch;
    showSearch(previousIndex);
    throw error;
  }
}

function moveQuestionIndex(offset) {
  const count = search?.questions.length;
  if (!count) return;
  showSearch((questionIndex + offset + count) % count);
  focusQuestion();
}

// Dialogs

function openViewer(card) {
  viewer.card = card;
  getElement("viewer-image").removeAttribute("src");
  getElement("viewer-image").src = card.url ? `images/${card.id}/large` : MISSING_IMAGE_URL;
  getElement("viewer-name").textContent = card.name;
  getElement("clear-answer").hidden = !card.label;
  renderAnswerButtons(viewer, card);
  viewer.showModal();
}

function answerInViewer(label) {
  const { card } = viewer;
  viewer.close();
  enqueueAction(() => submitAnswer(card, label));
}

function openDeleteDialog({ key, query, answer_count }) {
  getElement("delete-question").textContent = `Delete the search for ${query.name} and its ${formatCount(answer_count, "answer")}?`;
  getElement("confirm-delete").onclick = () =>
    enqueueAction(async () => {
      await sendRequest("DELETE", `searches/${key}`);
      await loadSavedSearches();
      (getElement("saved-searches").querySelector("a") ?? getElement("filter")).focus();
    });
  deleteDialog.showModal();
}

// Pointer events

function findCard(element) {
  return (element.closest(".question") ?? element.closest(".tile"))?.card;
}

// The first click of a double-click changes the page, so the second would hit a control that the user never chose.
for (const type of ["mousedown", "click"]) {
  const ignoreRepeatedClick = (event) => {
    if (event.detail < 2 || !event.target.closest("dialog, button, a") || event.target.closest("#undo")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  addEventListener(type, ignoreRepeatedClick, { capture: true });
}

getElement("gallery").onclick = ({ target }) => {
  if (findCard(target)) startSearch("searches", { id: findCard(target).id });
};
getElement("saved-searches").onclick = ({ target }) => {
  if (target.matches("button")) openDeleteDialog(target.closest("li").savedSearch);
};
getElement("search").onclick = ({ target }) => {
  const card = findCard(target);
  if (card && target.dataset.answer) enqueueAction(() => submitAnswer(card, target.dataset.answer));
  else if (card && target.closest(".tile")) openViewer(card);
};
for (const button of viewer.querySelectorAll("[data-answer]")) {
  button.onclick = () => answerInViewer(button.dataset.answer);
}
for (const dialog of [viewer, deleteDialog]) {
  dialog.onclick = ({ target }) => {
    if (target === dialog || target.matches("button")) dialog.close();
  };
}
getElement("search-from-viewer").onclick = () => startSearch("searches", { id: viewer.card.id });
getElement("undo").onclick = () => enqueueAction(() => updateSearch("POST", "/undo", {}));
getElement("more-results").onclick = () => {
  pageCount++;
  enqueueAction(() => updateSearch("GET", ""));
};
getElement("more-images").onclick = () => {
  pageCount++;
  enqueueAction(loadGallery);
};
getElement("filter").oninput = () => {
  pageCount = 1;
  enqueueAction(loadGallery);
};
for (const type of ["pointerdown", "keydown", "blur"]) {
  methodMenu.addEventListener(type, () => (isMenuUsedByPointer = type === "pointerdown"));
}
methodMenu.onchange = () => {
  const method = methodMenu.value;
  if (isMenuUsedByPointer) focusQuestion(); // so that the shortcuts work again
  enqueueAction(() => updateSearch("POST", "/method", { method }));
};

// Uploads

getElement("upload").onclick = () => getElement("file").click();
getElement("file").onchange = ({ target }) => {
  uploadFile(target.files[0]);
  target.value = "";
};
addEventListener("paste", (event) => uploadFile(event.clipboardData.files[0]));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  uploadFile(event.dataTransfer.files[0]);
});

// Keyboard

// A shortcut is queued and then acts on the state of that moment, so one that is pressed while a round loads is kept.
function getShortcutTask(event) {
  const key = event.key.toLowerCase();
  const hasModifier = event.ctrlKey || event.metaKey;
  if (hasModifier ? key === "z" && !event.shiftKey : key === "u") return () => updateSearch("POST", "/undo", {});
  if (hasModifier) return null;
  if (LABELS_BY_KEY[key]) return () => submitAnswer(search?.questions[questionIndex], LABELS_BY_KEY[key]);
  return OFFSETS_BY_KEY[key] ? () => moveQuestionIndex(OFFSETS_BY_KEY[key]) : null;
}

addEventListener("keydown", (event) => {
  if (event.altKey || event.target.matches("input, select") || deleteDialog.open) return;
  if (event.repeat && !event.key.startsWith("Arrow")) return;
  if (viewer.open) {
    const label = LABELS_BY_KEY[event.key.toLowerCase()];
    if (label && !event.ctrlKey && !event.metaKey) answerInViewer(label);
    return;
  }
  const task = getShortcutTask(event);
  if (!task) return;
  event.preventDefault();
  // After a failed answer, the queued keys would apply to the wrong questions.
  enqueueAction((hasEarlierFailure) => hasEarlierFailure || task());
});

// An image fails to load if its file was removed after the server listed it. The next response omits it.
addEventListener(
  "error",
  ({ target }) => {
    if (!(target instanceof HTMLImageElement) || target.src.endsWith(MISSING_IMAGE_URL)) return;
    target.src = MISSING_IMAGE_URL;
    if (isRefreshQueued || !findCard(target)) return;
    isRefreshQueued = true;
    enqueueTask(() => {
      isRefreshQueued = false;
      return search ? updateSearch("GET", "") : loadGallery();
    });
  },
  { capture: true },
);

addEventListener("hashchange", () => enqueueAction(loadLocation));
enqueueAction(loadLocation);
