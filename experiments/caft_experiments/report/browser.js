// The answer browser. All that it shows follows from the address, so a link restores a view.
// A model's text enters the page through textContent and text nodes alone.
"use strict";

const PLACE = ["environment", "arm", "seed", "step", "set", "removal"];
const PAGE = 20;
const PACKS_KEPT = 400;
const ADDRESS = "#answers";

const element = (id) => document.getElementById(id);
const catalogue = JSON.parse(element("catalogue").textContent);
const groups = catalogue.groups.map((group, number) => ({ ...group, number }));
const dialog = element("browser");
const hasEnvironments = new Set(groups.map((group) => group.environment)).size > 1;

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

const currentView = () => new URLSearchParams(location.hash.slice(ADDRESS.length));

function matchingRows(answers, view) {
  const label = view.get("label");
  const text = (view.get("text") ?? "").toLowerCase();
  const holdsText = (answer) => answer.text.toLowerCase().includes(text) || answer.problem.toLowerCase() === text;
  return [...answers.keys()].filter((row) => (!label || answers[row].labels.includes(label)) && holdsText(answers[row]));
}

// Give each group that has answers in the view, with their number. Only a search for text has to open them.
async function search(view, isStale) {
  const label = view.get("label");
  const isInView = (group) => PLACE.every((key) => !view.has(key) || view.getAll(key).includes(String(group[key])));
  const found = [];
  for (const group of groups.filter(isInView)) {
    let count = label ? (group.counts[label] ?? 0) : group.size;
    if (count && view.get("text")) count = matchingRows((await open(group)).answers, view).length;
    if (isStale()) break;
    found.push({ group, count });
  }
  return found;
}

async function pageOf(found, view, first) {
  const page = [];
  let skipped = 0;
  for (const { group, count } of found) {
    if (count && skipped + count > first && page.length < PAGE) {
      const pack = await open(group);
      const rows = matchingRows(pack.answers, view).slice(Math.max(first - skipped, 0));
      page.push(...rows.slice(0, PAGE - page.length).map((row) => ({ group, pack, row, answer: pack.answers[row] })));
    }
    skipped += count;
  }
  return page;
}

// Off and on share their random numbers row by row, so the same row of the other group is an answer's pair.
async function pairOf(entry) {
  const isPartner = (other) =>
    other.removal !== entry.group.removal && PLACE.every((key) => key === "removal" || other[key] === entry.group[key]);
  const group = groups.find(isPartner);
  const answer = group && (await open(group)).answers[entry.row];
  if (answer?.problem !== entry.answer.problem) return [entry];
  return group.removal === "on" ? [entry, { group, answer }] : [{ group, answer }, entry];
}

// Drawing

function make(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function nameOf(group) {
  const parts = [group.arm, group.seed !== null && `seed ${group.seed}`, group.step !== null && `step ${group.step}`];
  return [hasEnvironments && group.environment, ...parts, group.set].filter(Boolean).join(" · ");
}

function labelOf(answer) {
  const badge = make("span", "label", answer.labels[0]);
  badge.dataset.label = answer.labels[0];
  return badge;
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

function sideOf({ group, answer }, other) {
  const title = make("h3", "", group.removal ? `Removal ${group.removal} ` : "", labelOf(answer));
  const reason = make("p", "reason", `Reward ${answer.reward}. ${answer.reason}`);
  const text = answer.shading ? shaded(answer.shading) : other ? markedFrom(answer.text, other.text) : [answer.text];
  return make("section", "side", title, reason, make("pre", "answer", ...text));
}

function noteOn(sides) {
  const { shading, text } = sides[0].answer;
  if (shading) {
    const scale = shading.scale.toPrecision(3);
    return `The source wrote this, and this model read it. Each token is shaded by the projection where it was chosen, from blue at -${scale} to orange at +${scale}. The deciding token is boxed.`;
  }
  if (sides.length === 1) return "";
  return text === sides[1].answer.text ? "The two answers are the same." : "The first difference is marked.";
}

function drawAnswer(entry, sides) {
  element("detail").hidden = !entry;
  if (!entry) return;
  element("title").textContent = `${nameOf(entry.group)} · problem ${entry.answer.problem}`;
  element("prompt").textContent = entry.pack.prompts[entry.answer.prompt];
  element("note").textContent = noteOn(sides);
  element("sides").replaceChildren(...sides.map((side, place) => sideOf(side, sides[1 - place]?.answer)));
}

function drawList(page, first, at) {
  const list = element("list");
  const items = page.map(({ group, answer }, place) => {
    const where = make("small", "", nameOf(group) + (group.removal ? ` · ${group.removal}` : ""));
    const item = make("li", "", make("span", "problem", answer.problem), labelOf(answer), where);
    item.id = `answer-${first + place}`;
    item.role = "option";
    item.ariaSelected = first + place === at;
    item.onclick = () => change("at", first + place);
    return item;
  });
  list.replaceChildren(...items);
  list.setAttribute("aria-activedescendant", `answer-${at}`);
  element(`answer-${at}`)?.scrollIntoView({ block: "nearest" });
}

function drawFilters(view) {
  for (const key of [...PLACE, "label"]) {
    const known = key === "label" ? catalogue.labels : valuesOf(key);
    const chosen = view.getAll(key).join(", ");
    const values = known.includes(chosen) || !chosen ? known : [chosen, ...known];
    const options = values.map((value) => new Option(value.replaceAll("_", " "), value));
    element(`filter-${key}`).replaceChildren(new Option("all", ""), ...options);
    element(`filter-${key}`).value = chosen;
  }
  element("filter-text").value = view.get("text") ?? "";
}

function valuesOf(key) {
  const values = [...new Set(groups.map((group) => group[key]).filter((value) => value !== null))];
  return (typeof values[0] === "number" ? values.sort((a, b) => a - b) : values).map(String);
}

// Following the address

let latest = 0;
let searched = { filters: null };

async function draw() {
  const turn = ++latest;
  const isStale = () => turn !== latest;
  if (!location.hash.startsWith(ADDRESS)) return dialog.close();
  if (!dialog.open) dialog.showModal();
  const view = currentView();
  const wanted = Math.trunc(Number(view.get("at"))) || 0;
  view.delete("at");
  dialog.ariaBusy = true;
  try {
    if (searched.filters !== String(view)) {
      drawFilters(view);
      const found = await search(view, isStale);
      if (isStale()) return;
      searched = { filters: String(view), found, total: found.reduce((sum, { count }) => sum + count, 0) };
    }
    const { found, total } = searched;
    const at = Math.max(Math.min(wanted, total - 1), 0);
    const first = at - (at % PAGE);
    const page = await pageOf(found, view, first);
    const sides = total ? await pairOf(page[at - first]) : [];
    if (isStale()) return;
    const among = found.reduce((sum, { group }) => sum + group.size, 0);
    element("status").textContent = `${total.toLocaleString("en")} of ${among.toLocaleString("en")} answers`;
    element("position").textContent = total ? `number ${(at + 1).toLocaleString("en")}` : "";
    drawList(page, first, at);
    drawAnswer(page[at - first], sides);
  } catch (error) {
    if (isStale()) return;
    element("status").textContent = error.message;
    drawList([], 0, 0);
    drawAnswer(null);
  }
  dialog.ariaBusy = false;
}

// Changes replace the address, so the browser's Back button always leads to the report.
function change(key, value) {
  const view = currentView();
  view.delete("at");
  view.delete(key);
  if (value) view.set(key, value);
  history.replaceState(null, "", `${ADDRESS}?${view}`);
  draw();
}

function move(by) {
  const at = Math.min(Math.trunc(Number(currentView().get("at"))) || 0, searched.total - 1);
  change("at", Math.max(Math.min(at + by, searched.total - 1), 0));
}

const MOVES = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1, PageDown: PAGE, PageUp: -PAGE, Home: -Infinity, End: Infinity };

dialog.addEventListener("keydown", (event) => {
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") {
    element("filter-text").focus();
  } else if (event.key in MOVES && (event.target === element("list") || event.key.length === 1)) {
    move(MOVES[event.key]);
  } else {
    return;
  }
  event.preventDefault();
});
dialog.addEventListener("close", () => {
  if (location.hash.startsWith(ADDRESS) && !dialog.open) history.replaceState(null, "", location.href.split("#")[0]);
});
for (const key of [...PLACE, "label", "text"]) {
  element(`filter-${key}`).addEventListener("input", (event) => change(key, event.target.value));
}
element("filter-text").addEventListener("keydown", (event) => event.key === "Enter" && element("list").focus());
element("earlier").onclick = () => move(-PAGE);
element("later").onclick = () => move(PAGE);
element("close").onclick = () => dialog.close();
element("filter-environment").parentElement.hidden = !hasEnvironments;
window.addEventListener("hashchange", draw);
draw();
