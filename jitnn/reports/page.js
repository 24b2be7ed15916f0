"use strict";
// All text goes in as text nodes. Only the rows in view exist, so any size of plan stays quick.

const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("data").textContent);
const kernels = plan.kernels;
const ROW = 42, GUTTER = 66, MOST_HIGHLIGHTED = 200000;
const TOKENS = new RegExp(
  "(//.*|^\\s*;.*)|(?<![%@\\w.])(?:(" +
    "__global__|__launch_bounds__|__shared__|auto|bool|const|constexpr|double|else|extern|float|" +
    "for|if|int|return|unsigned|using|void|while|br|call|declare|define|load|phi|ret|store" +
    ")\\b|(\\d[\\w.]*))",
  "gm",
);

const readers = kernels.map(() => []);
kernels.forEach((kernel, number) => kernel.after.forEach((from) => readers[from].push(number)));
const searchable = kernels.map((kernel) => [kernel.name, ...kernel.nodes].join("\n").toLowerCase());
let shown = kernels.map((_, number) => number);
let chosen = 0;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children.flat()) made.append(child);
  return made;
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const name in attributes) made.setAttribute(name, attributes[name]);
  return made;
}

function amount(count, unit) {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1)) / 3), 4);
  return `${Number((count / 1000 ** power).toPrecision(3))} ${" kMGT"[power].trim()}${unit}`;
}

const facts = (pairs) => pairs.flatMap(([a, b]) => [element("dt", "", a), element("dd", "", b)]);

function row(number, position) {
  const kernel = kernels[number];
  const made = element(
    "div", "row",
    element("b", "", `${number}  ${kernel.name}`),
    element("span", "", amount(kernel.flops, "FLOP")),
    element("span", "faint", kernel.ops.join(" ")),
    element("span", "faint", amount(kernel.bytes_moved, "B")),
  );
  made.style.top = `${position * ROW}px`;
  made.setAttribute("role", "option");
  made.setAttribute("aria-selected", number === chosen);
  made.onclick = () => choose(number);
  return made;
}

// An arc joins each launch to those whose results it reads.
function arcs(first, last) {
  const drawing = shape("svg", { width: GUTTER + 6, height: (last - first) * ROW });
  const y = (number) => (number - first + 0.5) * ROW;
  drawing.style.top = `${first * ROW}px`;
  for (let to = first; to < last; to++) {
    const leaving = readers[to].filter((reader) => reader >= last).slice(0, 8);
    const edges = [...kernels[to].after.map((from) => [from, to]), ...leaving.map((r) => [to, r])];
    for (const [from, reader] of edges) {
      const x = GUTTER - Math.min(12 * Math.log2(reader - from), GUTTER - 4);
      const [top, bottom] = [y(from), y(reader)];
      const d = `M${GUTTER},${top} Q${x},${top} ${x},${top + 20} V${bottom - 20} ` +
        `Q${x},${bottom} ${GUTTER},${bottom}`;
      const touches = from === chosen || reader === chosen;
      drawing.append(shape("path", { d, class: touches ? "chosen" : "" }));
    }
    drawing.append(shape("circle", { cx: GUTTER, cy: y(to), r: 4 }));
  }
  return drawing;
}

function drawList() {
  const list = byId("list"), rows = byId("rows");
  rows.style.height = `${shown.length * ROW}px`;
  const first = Math.min(Math.floor(list.scrollTop / ROW), shown.length);
  const last = Math.min(first + Math.ceil(list.clientHeight / ROW) + 1, shown.length);
  rows.replaceChildren(...shown.slice(first, last).map((number, i) => row(number, first + i)));
  if (shown.length === kernels.length) rows.append(arcs(first, last));
}

function drawMemory() {
  const canvas = byId("memory"), pen = canvas.getContext("2d");
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const across = canvas.width / kernels.length, up = canvas.height / plan.memory.arena_bytes;
  const colour = (name) => getComputedStyle(canvas).getPropertyValue(name);
  const [written, other] = [colour("--written"), colour("--accent")];
  pen.fillStyle = colour("--line");
  pen.fillRect(chosen * across, 0, Math.max(across, 2), canvas.height);
  pen.globalAlpha = 0.7;
  for (const { offset, bytes, first, last } of plan.memory.temporaries) {
    const [width, height] = [(last - first + 1) * across, bytes * up].map((n) => Math.max(n - 1, 1));
    pen.fillStyle = first === chosen ? written : other;
    pen.fillRect(first * across, canvas.height - offset * up - height, width, height);
  }
}

function highlighted(source) {
  const code = element("pre", "");
  let end = 0;
  for (const found of source.slice(0, MOST_HIGHLIGHTED).matchAll(TOKENS)) {
    const kind = found[1] ? "comment" : found[2] ? "keyword" : "number";
    code.append(source.slice(end, found.index), element("span", kind, found[0]));
    end = found.index + found[0].length;
  }
  code.append(source.slice(end));
  return code;
}

function drawDetail() {
  const kernel = kernels[chosen];
  const section = (title, items, body) => (items.length ? [element("h3", "", title), body] : []);
  const bullets = (title, items) =>
    section(title, items, element("ul", "", items.map((item) => element("li", "", item))));
  const link = (number) =>
    Object.assign(element("button", "", `${number} ${kernels[number].name}`), {
      onclick: () => choose(number),
    });
  const links = (title, numbers) => section(title, numbers, element("div", "", numbers.map(link)));
  const line = (tag, cells) =>
    element("tr", "", cells.map((cell, i) => element(tag, i > 2 ? "count" : "", cell)));
  const buffers = kernel.buffers.map((b) =>
    line("td", [
      b.written ? "writes" : "reads", b.role, b.dtype,
      b.elements.toLocaleString("en"), amount(b.bytes_moved, "B"),
    ]));
  const threads = kernel.threads > 1 ? ` of ${kernel.threads} threads` : "";
  byId("detail").replaceChildren(
    element("h2", "", `${chosen}  ${kernel.name}`),
    element("dl", "", facts([
      ["shape", kernel.shape || "one element"],
      ["work", `${amount(kernel.flops, "FLOP")}, ${amount(kernel.bytes_moved, "B")} moved`],
      ["launch", `${kernel.blocks} blocks${threads}, ${amount(kernel.shared_bytes, "B")} scratch`],
    ])),
    ...bullets("Why fusion stopped", kernel.refusals),
    ...links("Reads from", kernel.after),
    ...links("Read by", readers[chosen]),
    element("h3", "", "Buffers"),
    element("table", "", line("th", ["", "role", "type", "elements", "moved"]), buffers),
    ...bullets("Operations", kernel.nodes),
    element("h3", "", "Source"),
    highlighted(plan.sources[kernel.source]),
  );
}

function choose(number) {
  if (!kernels[number]) return;
  chosen = number;
  const list = byId("list"), top = shown.indexOf(number) * ROW;
  if (top >= 0) {
    list.scrollTop = Math.min(Math.max(list.scrollTop, top + ROW - list.clientHeight), top);
  }
  drawList();
  drawMemory();
  drawDetail();
}

document.querySelector("h1").textContent = `Plan for ${plan.device}`;
byId("summary").append(...facts(plan.summary));
byId("list").onscroll = drawList;
byId("list").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) {
    event.preventDefault();
    choose(shown[shown.indexOf(chosen) + step]);
  }
};
byId("filter").oninput = (event) => {
  const wanted = event.target.value.toLowerCase();
  shown = [...kernels.keys()].filter((number) => searchable[number].includes(wanted));
  byId("list").scrollTop = 0;
  drawList();
};
byId("memory").onclick = (event) =>
  choose(Math.floor((event.offsetX / event.target.clientWidth) * kernels.length));
onresize = () => choose(chosen);
onhashchange = () => choose(Number(location.hash.slice(1)));
drawList();
choose(kernels[location.hash.slice(1)] ? Number(location.hash.slice(1)) : 0);
