// The script of label.html. Names reach the page as text only, never as markup.
"use strict";

const element = (id) => document.getElementById(id);
const round = JSON.parse(element("round").textContent);
const items = round.items;
const typed = element("typed");
const DIGITS = [..."1234567890"];
const MOST_CHOICES = 200;
const REASONS = { typical: "", unsure: "The classifier is unsure", unfamiliar: "Far from the known classes" };
const STORE = `dist_la labels ${round.id}`;

let answers = new Map(); // from an item's id to its class, or to null if it was skipped
let added = []; // the classes that were typed here, in the order of their first use
let position = 0; // of the item that is shown. Past the last one lies the closing panel.
let choices = []; // what the list offers now
let chosen = -1; // the choice that Enter takes
let couldBeLost = false; // whether there are answers that neither the browser nor a saved file holds

// ---- Answers, which the browser keeps over a reload

function restore() {
  try {
    const stored = JSON.parse(localStorage.getItem(STORE));
    [answers, added] = [new Map(stored.answers), stored.added];
  } catch {
    // Nothing is stored yet, or the browser forbids it.
  }
}

function remember() {
  try {
    localStorage.setItem(STORE, JSON.stringify({ answers: [...answers], added }));
  } catch {
    couldBeLost = true;
  }
}

const labelOf = (item) => answers.get(item.id) ?? null;
const allClasses = () => [...new Set([...round.classes, ...added])];
// Names that differ only by case, spaces or underscores are one class. As single letters, a and A are two.
const plain = (name) => (name.length === 1 ? name : name.toLowerCase().replace(/[\s_]+/g, ""));
const tidy = (text) => text.replace(/\s+/g, " ").trim().normalize("NFC");
const knownAs = (text) => allClasses().find((name) => plain(name) === plain(text));

function tally() {
  const counts = new Map();
  for (const label of items.map(labelOf)) if (label) counts.set(label, (counts.get(label) ?? 0) + 1);
  return counts;
}

function changeAnswers(change) {
  change();
  const used = tally(); // a mistyped class goes with its last image
  added = [...new Set([...added, ...used.keys()])].filter((name) => used.has(name));
  remember();
}

function firstOpen(from) {
  const open = (item) => !answers.has(item.id);
  const later = items.findIndex((item, place) => place >= from && open(item));
  const found = later >= 0 ? later : items.findIndex(open);
  return found >= 0 ? found : items.length;
}

function answer(label) {
  changeAnswers(() => answers.set(items[position].id, label));
  element("latest").textContent = `Image ${position + 1}: ${label ?? "skipped"}`;
  go(firstOpen(position + 1));
}

function skip() {
  if (answers.has(items[position].id)) go(position + 1);
  else answer(null);
}

function clear() {
  changeAnswers(() => answers.delete(items[position].id));
  go(position);
}

function rename(old) {
  const text = tidy(prompt(`Rename "${old}" on all its images to:`, old) ?? "");
  if (!text) return;
  const name = knownAs(text) === old ? text : (knownAs(text) ?? text);
  changeAnswers(() => {
    added = added.map((each) => (each === old ? name : each));
    for (const [id, label] of answers) if (label === old) answers.set(id, name);
  });
  go(position);
}

function save() {
  // As in every table of dist_la, a leading ' keeps a spreadsheet from running a cell as a formula.
  const cell = (text) => {
    const safe = /^[=+\-@\t\r']/.test(text) ? `'${text}` : text;
    return /[",;|\t\r\n]/.test(safe) ? `"${safe.replaceAll('"', '""')}"` : safe;
  };
  const lines = ["key,label", ...items.map((item) => `${cell(item.key)},${cell(labelOf(item) ?? "")}`), ""];
  const file = new Blob(["\ufeff", lines.join("\r\n")], { type: "text/csv" });
  make("a", { href: URL.createObjectURL(file), download: "labels.csv" }).click();
  couldBeLost = false;
  element("latest").textContent = "Saved labels.csv among your downloads";
  element("save-at-end").textContent = "Saved. Save again";
}

// ---- Drawing

function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Digits choose classes, unless a class's own name starts with one.
const hasDigitKeys = () => !allClasses().some((name) => /^\d/.test(name));

function listChoices() {
  const [item, text, classes] = [items[position], tidy(typed.value), allClasses()];
  if (!text) {
    const digits = hasDigitKeys() ? DIGITS : [];
    const first = labelOf(item) ?? item.guess;
    choices = classes.map((name, place) => ({ name, key: digits[place] }));
    choices = choices.filter((choice, place) => place < MOST_CHOICES || choice.name === first);
    chosen = choices.findIndex((choice) => choice.name === first);
    return;
  }
  // Enter takes what was typed, and never a longer name: `bee` must not become `beetle`.
  const same = knownAs(text);
  const start = (name) => plain(name).toLowerCase().indexOf(plain(text).toLowerCase());
  const others = classes.filter((name) => name !== same && start(name) >= 0);
  others.sort((one, other) => (start(one) > 0) - (start(other) > 0));
  choices = [
    { name: same ?? text, isNew: same === undefined },
    ...others.slice(0, MOST_CHOICES).map((name, place) => ({ name, key: place === 0 ? "Tab" : undefined })),
  ];
  chosen = 0;
}

function drawChoices() {
  const [item, counts] = [items[position], tally()];
  const buttons = choices.map(({ name, key, isNew }, place) => {
    const guess = name === item.guess ? `guess, ${Math.round(100 * item.probability)}%` : "";
    const button = make(
      "button",
      { tabIndex: -1, title: name, onclick: () => answer(name) },
      make("kbd", {}, key ?? ""),
      make("span", { className: "name" }, name),
      make("span", { className: "quiet" }, isNew ? "new class" : guess || (counts.get(name) ?? "")),
      ...(place === chosen ? [make("kbd", {}, "Enter")] : []),
    );
    button.classList.toggle("chosen", place === chosen);
    button.classList.toggle("given", name === labelOf(item));
    button.oncontextmenu = (event) => {
      if (!added.includes(name)) return;
      event.preventDefault();
      rename(name);
    };
    return button;
  });
  element("choices").replaceChildren(...buttons);
  buttons[chosen]?.scrollIntoView({ block: "nearest" });
  element("hint").textContent = allClasses().length
    ? "Type to search or to add a class (after a space, if it starts with a digit). Right-click a new class to rename it."
    : "Type what the large image shows, and press Enter. Each class then gets a digit as its key.";
}

function drawItem(item) {
  const show = (picture) => (picture ? (element("picture").src = picture) : element("picture").removeAttribute("src"));
  const similar = item.similar.map((row) => {
    const { key, picture } = round.similar[row];
    const [enlarge, undo] = [() => show(picture), () => show(item.picture)];
    return make("img", { src: picture, alt: key, title: key, onmousedown: enlarge, onmouseup: undo, onmouseout: undo });
  });
  show(item.picture);
  element("similar").replaceChildren(...similar);
  element("place").textContent = `Image ${position + 1}`;
  element("key").textContent = element("key").title = item.key;
  element("reason").textContent = REASONS[item.reason];
  element("skip").replaceChildren(answers.has(item.id) ? "Next " : "Skip ", make("kbd", {}, "→"));
  listChoices();
  drawChoices();
}

function drawProgress() {
  const labelled = items.filter(labelOf).length;
  const skipped = items.filter((item) => answers.get(item.id) === null).length;
  const counts = `${labelled} of ${items.length} labelled${skipped ? `, ${skipped} skipped` : ""}`;
  element("counts").textContent = element("summary").textContent = counts;
  element("tally").textContent = [...tally()].map(([name, count]) => `${name} (${count})`).join(", ");
  Object.assign(element("progress"), { max: items.length, value: labelled + skipped });
  items.forEach((item, place) => {
    const [button, label] = [thumbnails[place], labelOf(item)];
    const state = label ? "labelled" : answers.has(item.id) ? "skipped" : "";
    const [className, text] = [place === position ? `${state} current` : state, label ?? state];
    if (button.className !== className) button.className = className;
    if (button.title !== text) button.title = button.lastChild.textContent = text;
  });
}

function go(place) {
  position = Math.max(0, Math.min(place, items.length));
  const isFinished = position === items.length;
  element("view").hidden = element("panel").hidden = isFinished;
  element("finish").hidden = !isFinished;
  element("save-at-end").textContent = "Save labels.csv";
  typed.value = "";
  drawProgress();
  if (isFinished) return;
  drawItem(items[position]);
  element("strip").scrollLeft = thumbnails[position].offsetLeft - element("strip").clientWidth / 2;
  typed.focus({ preventScroll: true });
}

// ---- Keys

function actionOf({ key, ctrlKey, metaKey, altKey, shiftKey, target }) {
  if (ctrlKey || metaKey) return key === "s" && !altKey ? save : undefined;
  if (altKey || (key === "Enter" && target.tagName === "BUTTON")) return undefined;
  if (position === items.length) return { Enter: save, ArrowLeft: () => go(position - 1) }[key];
  const step = (by) => () => {
    chosen = Math.max(0, Math.min(chosen + by, choices.length - 1));
    drawChoices();
  };
  const keyed = !(key === "Tab" && shiftKey) && choices.find((choice) => choice.key === key);
  if (keyed && (key === "Tab" || !typed.value)) return () => answer(keyed.name);
  return {
    Enter: () => choices[chosen] && answer(choices[chosen].name),
    ArrowDown: step(1),
    ArrowUp: step(-1),
    Escape: () => go(position),
    ...(typed.value ? {} : { ArrowLeft: () => go(position - 1), ArrowRight: skip, Delete: clear }),
  }[key];
}

document.addEventListener("keydown", (event) => {
  const action = event.isComposing ? undefined : actionOf(event);
  if (action) {
    event.preventDefault();
    // A key that is held down must not label or skip images that nobody has seen.
    if (!event.repeat || ["ArrowUp", "ArrowDown", "ArrowLeft"].includes(event.key)) action();
  } else if (event.key.length === 1 && event.key !== " " && !event.ctrlKey && !event.metaKey) {
    typed.focus({ preventScroll: true });
  }
});
typed.addEventListener("input", () => {
  listChoices();
  drawChoices();
});
// A button that kept the focus after a click would take the next Enter for itself.
document.addEventListener("mousedown", (event) => event.target.closest("button, img") && event.preventDefault());
addEventListener("beforeunload", (event) => couldBeLost && event.preventDefault());
addEventListener("storage", (event) => {
  if (event.key !== STORE) return;
  restore(); // the same page is open in another tab
  go(position);
});

// ---- Start

const thumbnails = items.map((item, place) =>
  make(
    "button",
    { tabIndex: -1, onclick: () => go(place) },
    make("img", { alt: `Image ${place + 1}`, loading: "lazy", ...(item.picture && { src: item.picture }) }),
    make("span", { className: "name" }),
  ),
);
element("strip").append(...thumbnails);
element("title").textContent = document.title = `Label ${round.name}`;
element("target").textContent = round.labels;
element("command").textContent = round.command;
element("save").onclick = element("save-at-end").onclick = save;
element("back").onclick = () => go(position - 1);
element("clear").onclick = clear;
element("skip").onclick = skip;
restore();
go(firstOpen(0));
