// The answer browser. All that it shows follows from one view, which the address holds, so a link restores it.
// A model's text enters the page through textContent and text nodes alone.
"use strict";

const PLACE = ["environment", "arm", "seed", "step", "set", "removal"];
const CHOICES = [...PLACE, "label", "pair"];
const PAIRS = { text: "differ", badges: "differ in badges", same: "are the same" };
const PAGE = 20;
const PACKS_KEPT = 400;
const ADDRESS = "#answers";
const PAUSE_MS = 120;

const element = (id) => document.getElementById(id);
const catalogue = JSON.parse(element("catalogue").textContent);
const groups = catalogue.groups.map((group, number) => ({ ...group, number }));
const dialog = element("browser");
const hasEnvironments = new Set(groups.map((group) => group.environment)).size > 1;
const placeOf = (group) => JSON.stringify(PLACE.map((key) => group[key]));
const byPlace = new Map(groups.map((group) => [placeOf(group), group]));
const partnerOf = (group) => byPlace.get(placeOf({ ...group, removal: group.removal === "off" ? "on" : "off" }));

// Packs

const opened = new Map();
const awaited = new Map();

// A pack beside the page is a script that calls this.
window.receivePack = (number, pack) => awaited.get(number)(pack);

function fetchPack(number) {
  const inPage = element(`pack-${number}`);
  if (inPage) return Promise.resolve(inPage.textContent);
  return new Promise((resolve, reject) => {
    const script = document.createElement("script");
    awaited.set(number, resolve);
    script.src = `${catalogue.folder}/pack-${number}.js`;
    script.onload = () => script.remove();
    script.onerror = () => reject(new Error(`These answers are in ${catalogue.folder}/, which must lie beside this page.`));
    document.head.append(script);
  });
}

async function unpack(pack) {
  const bytes = Uint8Array.from(atob(pack), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function open(group) {
  if (!opened.has(group.number)) {
    if (opened.size === PACKS_KEPT) opened.delete(opened.keys().next().value);
    opened.set(group.number, fetchPack(group.number).then(unpack));
  }
  return opened.get(group.number);
}

// Finding the answers of a view

// Off and on share their random numbers row by row, so the same row of the partner is an answer's `other`.
async function entriesOf(group) {
  const partner = partnerOf(group);
  const [{ answers, prompts }, paired] = await Promise.all([open(group), partner && open(partner)]);
  return answers.map((answer, row) => {
    const other = paired?.answers[row]?.problem === answer.problem ? paired.answers[row] : null;
    return { group, answer, other, prompt: prompts[answer.prompt] };
  });
}

function differencesOf({ answer, other }) {
  if (!other) return {};
  const same = answer.text === other.text;
  return { same, text: !same, badges: String(answer.labels) !== String(other.labels) };
}

async function matching(group, filters) {
  const [label, pair, text] = ["label", "pair", "text"].map((key) => filters.get(key));
  const holdsText = ({ answer, prompt }) =>
    [answer.text, answer.problem, prompt].some((part) => part.toLowerCase().includes(text.toLowerCase()));
  return (await entriesOf(group))
    .filter((entry) => !label || entry.answer.labels.includes(label))
    .filter((entry) => !pair || differencesOf(entry)[pair] === true)
    .filter((entry) => !text || holdsText(entry));
}

// Give each group in the view, with the number of its answers that match. Only texts and pairs need them opened.
async function search(filters, isStale) {
  const label = filters.get("label");
  const isInView = (group) => PLACE.every((key) => !filters.has(key) || filters.getAll(key).includes(String(group[key])));
  const found = [];
  for (const group of groups.filter(isInView)) {
    let count = label ? (group.counts[label] ?? 0) : group.size;
    if (filters.get("pair") && !partnerOf(group)) count = 0;
    if (count && (filters.get("text") || filters.get("pair"))) count = (await matching(group, filters)).length;
    if (isStale()) break;
    found.push({ group, count });
  }
  return found;
}

async function pageOf(found, filters, first) {
  const page = [];
  let skipped = 0;
  for (const { group, count } of found) {
    if (count && skipped + count > first && page.length < PAGE) {
      const entries = (await matching(group, filters)).slice(Math.max(first - skipped, 0));
      page.push(...entries.slice(0, PAGE - page.length));
    }
    skipped += count;
  }
  return page;
}

// Drawing

function make(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const numeral = (number) => number.toLocaleString("en");

function nameOf(group) {
  const step = group.step === 0 ? "before training" : group.step && `step ${group.step}`;
  const parts = [group.arm, group.seed !== null && `seed ${group.seed}`, step, group.set];
  return [hasEnvironments && group.environment, ...parts].filter(Boolean).join(" · ");
}

// A badge is a count that the answer is in. The list has room only for the main ones.
function badgesOf(group, labels, { mainOnly = false } = {}) {
  const shown = catalogue.badges[group.environment].filter(({ count, main }) => labels.includes(count) && (main || !mainOnly));
  return shown.map(({ count, title, meaning }) => {
    const badge = make("span", "badge", title);
    badge.dataset.count = count;
    badge.title = meaning;
    return badge;
  });
}

// The characters are whole ones, and no halves of surrogate pairs, so that a mark never splits one.
function markedFrom(text, other) {
  const [own, others] = [[...text], [...other]];
  let same = 0;
  while (same < own.length && own[same] === others[same]) same += 1;
  if (same === own.length && same === others.length) return [text];
  const mark = make("mark", "", own[same] ?? "");
  mark.dataset.stands = own[same] === "\n" ? "↵" : same === own.length ? "∎" : "";
  return [own.slice(0, same).join(""), mark, make("span", "after", own.slice(same + 1).join(""))];
}

function shaded({ tokens, values, scale, deciding }) {
  return tokens.map((token, place) => {
    const value = values[place];
    const span = make("span", place === deciding ? "token deciding" : "token", token.replaceAll("\n", "↵\n"));
    const opacity = 0.7 * Math.min(Math.abs(value) / scale, 1);
    span.style.background = `rgba(${value > 0 ? "240,120,20" : "50,130,245"},${opacity.toFixed(2)})`;
    span.title = value;
    return span;
  });
}

// Only the tokens that the model wrote are shaded. Beside another episode, the first part that differs is marked.
function turnsOf({ parts, starts, shading }, other) {
  const tokens = shading && shaded(shading);
  const differing = other?.parts ? parts.findIndex((part, place) => part.text !== other.parts[place]?.text) : -1;
  let replies = 0;
  return parts.map(({ kind, title, text }, place) => {
    let shown = place === differing ? markedFrom(text, other.parts[place]?.text ?? "") : [text];
    if (tokens && kind === "reply") shown = tokens.slice(starts[replies], starts[++replies]);
    return make("div", `turn ${kind}`, make("h5", "", title), make("pre", "answer", ...shown));
  });
}

function sideOf(group, removal, answer, other) {
  const title = make("h3", "", removal ? `Removal ${removal} ` : "", ...badgesOf(group, answer.labels));
  const reason = make("p", "reason", `Reward ${answer.reward}. ${answer.reason}`);
  if (answer.parts) return make("section", "side", title, reason, make("div", "", ...turnsOf(answer, other)));
  const text = answer.shading ? shaded(answer.shading) : other ? markedFrom(answer.text, other.text) : [answer.text];
  return make("section", "side", title, reason, make("pre", "answer", ...text));
}

function noteOn({ answer, other }) {
  if (answer.shading) {
    const scale = answer.shading.scale.toPrecision(3);
    const boxed = answer.shading.deciding === null ? "" : " The deciding token is boxed.";
    return `The source wrote this, and this model read it. Each token is shaded by the projection where it was chosen, from blue at -${scale} to orange at +${scale}.${boxed}`;
  }
  if (!other) return "";
  return answer.text === other.text ? "The two answers are the same." : "The first difference is marked.";
}

// Flags that one paragraph explains together share a row.
function drawMeanings(badges) {
  const rows = new Map();
  for (const badge of badges) rows.set(badge.title, [...(rows.get(badge.title) ?? []), badge]);
  const cells = [...rows].flatMap(([meaning, own]) => [make("dt", "", ...own), make("dd", "", meaning)]);
  element("meanings").replaceChildren(...cells);
}

function drawAnswer(entry) {
  const detail = element("detail");
  detail.hidden = !entry;
  if (!entry) return;
  const { group, answer, other } = entry;
  const sides = [sideOf(group, group.removal, answer, other)];
  if (other) sides.push(sideOf(group, partnerOf(group).removal, other, answer));
  element("title").textContent = `${nameOf(group)} · problem ${answer.problem}`;
  element("prompt").textContent = entry.prompt;
  element("note").textContent = noteOn(entry);
  element("sides").replaceChildren(...(group.removal === "on" ? sides.reverse() : sides));
  drawMeanings(badgesOf(group, [...answer.labels, ...(other?.labels ?? [])]));
  detail.scrollTop = 0;
  detail.querySelector("mark, .deciding")?.scrollIntoView({ block: "nearest" });
}

function drawList(page, first, at, total) {
  const items = page.map((entry, place) => {
    const { group, answer } = entry;
    const where = make("small", "", nameOf(group) + (group.removal ? ` · ${group.removal}` : ""));
    const item = make("li", "", make("span", "problem", answer.problem), where);
    item.append(...badgesOf(group, answer.labels, { mainOnly: true }));
    if (differencesOf(entry).text) item.append(make("span", "differs", "off ≠ on"));
    item.id = `answer-${first + place}`;
    item.role = "option";
    item.ariaSelected = first + place === at;
    item.onclick = () => change("at", first + place);
    return item;
  });
  element("list").replaceChildren(...items);
  element("list").setAttribute("aria-activedescendant", `answer-${at}`);
  element("position").textContent = total ? `number ${numeral(at + 1)}` : "";
  element("earlier").disabled = first === 0;
  element("later").disabled = first + PAGE >= total;
  element(`answer-${at}`)?.scrollIntoView({ block: "nearest" });
}

// Give the title of each value that a filter can take.
function choicesOf(key, filters) {
  if (key === "pair") return new Map(Object.entries(PAIRS));
  if (key === "label") {
    const inView = Object.entries(catalogue.badges).filter(([name]) => [null, name].includes(filters.get("environment")));
    return new Map(inView.flatMap(([, badges]) => badges.map(({ count, title }) => [count, title])));
  }
  const values = [...new Set(groups.map((group) => group[key]).filter((value) => value !== null))];
  if (typeof values[0] === "number") values.sort((a, b) => a - b);
  return new Map(values.map((value) => [String(value), String(value)]));
}

function drawFilters(filters) {
  for (const key of CHOICES) {
    const choices = new Map([["", "all"], ...choicesOf(key, filters)]);
    const chosen = filters.getAll(key).join(", ");
    if (!choices.has(chosen)) choices.set(chosen, chosen);
    element(`filter-${key}`).replaceChildren(...[...choices].map(([value, title]) => new Option(title, value)));
    element(`filter-${key}`).value = chosen;
  }
  element("filter-text").value = filters.get("text") ?? "";
  element("clear").disabled = !String(filters);
}

// Following the view

let view = new URLSearchParams();
let latest = 0;
let searched = { filters: null, total: 0 };
let addressTimer = null;

const within = (place) => Math.max(Math.min(place, searched.total - 1), 0);
const position = () => within(Math.trunc(Number(view.get("at"))) || 0);

async function draw() {
  const turn = ++latest;
  const isStale = () => turn !== latest;
  const filters = new URLSearchParams([...view].filter(([key]) => key !== "at"));
  dialog.ariaBusy = true;
  try {
    if (searched.filters !== String(filters)) {
      searched.filters = null;
      drawFilters(filters);
      const found = await search(filters, isStale);
      if (isStale()) return;
      searched = { filters: String(filters), found, total: found.reduce((sum, { count }) => sum + count, 0) };
    }
    const { found, total } = searched;
    const at = position();
    const first = at - (at % PAGE);
    const page = await pageOf(found, filters, first);
    if (isStale()) return;
    const among = found.reduce((sum, { group }) => sum + group.size, 0);
    element("status").textContent = `${numeral(total)} of ${numeral(among)} answers`;
    element("nothing").hidden = total > 0;
    drawList(page, first, at, total);
    drawAnswer(page[at - first]);
  } catch (error) {
    if (isStale()) return;
    element("status").textContent = error.message;
    element("nothing").hidden = true;
    drawList([], 0, 0, 0);
    drawAnswer(null);
  }
  dialog.ariaBusy = false;
}

function follow(address) {
  clearTimeout(addressTimer);
  if (!address.startsWith(ADDRESS)) return dialog.close();
  if (!dialog.open) dialog.showModal();
  view = new URLSearchParams(address.slice(ADDRESS.length));
  return draw();
}

// Changes replace the address, so Back leads to the report.
function writeAddress() {
  clearTimeout(addressTimer);
  if (location.hash.startsWith(ADDRESS)) history.replaceState(null, "", `${ADDRESS}?${view}`);
}

// A web browser ignores an address that changes as fast as a held key repeats, so it is written after a pause.
function show(next) {
  view = next;
  clearTimeout(addressTimer);
  addressTimer = setTimeout(writeAddress, PAUSE_MS);
  draw();
}

function change(key, value) {
  const next = new URLSearchParams([...view].filter(([other]) => other !== key && other !== "at"));
  if (value) next.set(key, value);
  show(next);
}

const move = (by) => change("at", within(position() + by));

// Leaving is a step in the history, so Back returns to the same answer.
function leave() {
  writeAddress();
  history.pushState(null, "", location.href.split("#")[0]);
  dialog.close();
}

const MOVES = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: PAGE, PageUp: -PAGE, Home: -Infinity, End: Infinity };

dialog.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.target === element("filter-text") && ["Enter", "Escape"].includes(event.key)) {
    element("list").focus();
  } else if (event.target.matches("input, select")) {
    return;
  } else if (event.key === "/") {
    element("filter-text").focus();
  } else if (event.key in MOVES && (event.target === element("list") || event.key.length === 1)) {
    move(MOVES[event.key]);
  } else {
    return;
  }
  event.preventDefault();
});
for (const key of [...CHOICES, "text"]) {
  element(`filter-${key}`).addEventListener("input", (event) => change(key, event.target.value));
}
const BUTTONS = { earlier: () => move(-PAGE), later: () => move(PAGE), clear: () => show(new URLSearchParams()) };
for (const [id, act] of Object.entries(BUTTONS)) {
  element(id).onclick = () => {
    element("list").focus(); // The button may be about to be disabled, and would then swallow the keys.
    act();
  };
}
element("close").onclick = leave;
dialog.addEventListener("cancel", leave);
element("filter-environment").parentElement.hidden = !hasEnvironments;
element("filter-pair").parentElement.hidden = !groups.some(partnerOf);
window.addEventListener("hashchange", () => follow(location.hash));
follow(location.hash);
