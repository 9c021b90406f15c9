// Renders the server's JSON. File names go only into attributes and text, never into markup.

export const MISSING_IMAGE_URL = "static/missing.svg";
export const getElement = (id) => document.getElementById(id);

const reducedMotionQuery = matchMedia("(prefers-reduced-motion: reduce)");

export function renderGallery({ title, count, features, model_hint, methods, images, total }) {
  document.title = `${title} · relfeed`;
  getElement("about").textContent = `${title} · ${formatCount(count, "image")} · ${features}`;
  setOptionalText(
    "model-hint",
    model_hint &&
      `These descriptors compare only colour, edges and texture. A model would find more. ${model_hint} ` +
        "Your searches carry over.",
  );
  getElement("method").replaceChildren(...methods.map(([value, text]) => new Option(text, value)));
  renderTiles(getElement("gallery"), images);
  getElement("no-images").hidden = total > 0;
  getElement("more-images").hidden = images.length >= total;
}

export function renderSavedSearches(savedSearches) {
  getElement("saved").hidden = !savedSearches.length;
  getElement("saved-searches").replaceChildren(
    ...savedSearches.map((savedSearch) => {
      const { key, query, answer_count } = savedSearch;
      const startTime = key.replace(/(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d).*/, "$1-$2-$3 $4:$5");
      const node = cloneTemplate("saved-search-template");
      node.savedSearch = savedSearch;
      node.querySelector("a").href = `#${key}`;
      node.querySelector("img").src = query.url ?? MISSING_IMAGE_URL;
      node.querySelector(".name").textContent = node.title = query.name;
      node.querySelector(".muted").textContent = `${formatCount(answer_count, "answer")} · ${startTime}`;
      node.querySelector("button").ariaLabel = `Delete the search for ${query.name}`;
      return node;
    }),
  );
}

export function renderSearch(search, questionIndex, pageCount) {
  const { key, query, questions, answers, results } = search;
  setImageUrl(getElement("query"), query.url);
  getElement("query-name").textContent = getElement("query-name").title = query.name;
  getElement("method").value = search.method;
  getElement("export-labels").href = `searches/${key}/labels.csv`;
  getElement("export-matches").href = `searches/${key}/matches.csv?pages=${pageCount}`;
  getElement("undo").disabled = !search.can_undo;
  setOptionalText("warning", search.warning);

  renderTiles(getElement("questions"), questions, "question-template");
  [...getElement("questions").children].forEach((node, index) => (node.ariaCurrent = index === questionIndex));
  getElement("exhausted").hidden = questions.length > 0;
  getElement("round").textContent = questions.length ? `Round ${search.round}` : "";

  const { relevant = [], irrelevant = [], skipped = [] } = Object.groupBy(answers.toReversed(), (card) => card.label);
  renderTiles(getElement("answers"), [...relevant, ...irrelevant, ...skipped]);
  getElement("answer-counts").textContent = `${relevant.length} yes · ${irrelevant.length} no · ${skipped.length} skipped`;

  renderMatches(search);
  getElement("no-results").hidden = results.length > 0;
  getElement("more-results").hidden = results.length >= search.total;
}

function renderMatches({ results, total, confirmed_count, likely_count, fallback_reason }) {
  const summary = [`${confirmed_count} confirmed`];
  if (likely_count !== null) summary.push(`${likely_count.toLocaleString()} likely`);
  else if (total > confirmed_count) summary.push(fallback_reason ?? "only Auto estimates probabilities");
  getElement("match-summary").textContent = summary.join(" · ");

  const grid = getElement("results");
  const divider = document.createElement("p");
  divider.id = "likely-end";
  divider.textContent =
    confirmed_count + likely_count
      ? "The likely matches end here. The rest are below 50%."
      : "No match is above 50% yet. Answer a few questions.";
  const dividerIndex = likely_count === null ? Infinity : confirmed_count + likely_count;
  renderTiles(grid, results, "tile-template", dividerIndex < results.length ? [dividerIndex, divider] : null);
}

// Reuses the node of each card that remains, so that it keeps the focus and is animated to its new position.
// `insertion` is an index and a node to insert there.
function renderTiles(container, cards, templateId = "tile-template", insertion = null) {
  const oldNodes = [...container.children].filter((node) => node.card);
  const nodesById = new Map(oldNodes.map((node) => [node.card.id, node]));
  const oldOffsets = new Map(oldNodes.map((node) => [node, [node.offsetLeft, node.offsetTop]]));
  const focusedElement = document.activeElement;
  const focusedIndex = oldNodes.findIndex((node) => node.contains(focusedElement));

  const nodes = cards.map((card) => updateTile(nodesById.get(card.id) ?? cloneTemplate(templateId), card));
  const children = insertion ? nodes.toSpliced(insertion[0], 0, insertion[1]) : nodes;
  const isUnchanged = (node, index) => node.isEqualNode(container.children[index]);
  if (children.length === container.children.length && children.every(isUnchanged)) return;
  container.replaceChildren(...children);

  if (container.contains(focusedElement)) focusedElement.focus({ preventScroll: true });
  else if (focusedIndex >= 0) (nodes[focusedIndex] ?? nodes.at(-1))?.focus({ preventScroll: true });
  if (oldNodes.length && !reducedMotionQuery.matches) animateTiles(nodes, oldOffsets);
}

function updateTile(node, card) {
  const image = node.querySelector("img");
  const percentage = card.probability == null ? "" : formatProbability(card.probability);
  node.card = card;
  node.dataset.label = card.label ?? "";
  node.ariaLabel = [card.name, card.label, percentage].filter(Boolean).join(", ");
  image.alt = image.title = card.name;
  setImageUrl(image, card.url);
  node.querySelector(".probability")?.replaceChildren(percentage);
  renderAnswerButtons(node, card);
  return node;
}

export function renderAnswerButtons(container, card) {
  for (const button of container.querySelectorAll("[data-answer]")) {
    button.ariaPressed = button.dataset.answer === card.label;
  }
}

function animateTiles(nodes, oldOffsets) {
  const keyframes = nodes.map((node) => {
    if (!oldOffsets.has(node)) return { opacity: 0, offset: 0 };
    const [left, top] = oldOffsets.get(node);
    return { translate: `${left - node.offsetLeft}px ${top - node.offsetTop}px`, offset: 0 };
  });
  nodes.forEach((node, index) => node.animate(keyframes[index], { duration: 350, easing: "ease-out" }));
}

// Requests each URL once, so that one that failed is not retried on every render.
function setImageUrl(image, url) {
  if (image.requestedUrl !== url) image.src = url ?? MISSING_IMAGE_URL;
  image.requestedUrl = url;
}

function setOptionalText(id, text) {
  getElement(id).textContent = text;
  getElement(id).hidden = !text;
}

function cloneTemplate(id) {
  return getElement(id).content.firstElementChild.cloneNode(true);
}

// Rounds down, so that no tile below the 50% threshold shows 50%.
function formatProbability(probability) {
  return probability < 0.01 ? "<1%" : `${Math.min(Math.floor(100 * probability), 99)}%`;
}

export function formatCount(count, noun) {
  return `${count.toLocaleString()} ${noun}${count === 1 ? "" : "s"}`;
}
