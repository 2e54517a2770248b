// A map of rows or words. Points glide from step to step; dragging or searching selects them.
import { PALETTE, el, figure, fill, tooltip } from "./dom.js";
import { createStepper } from "./stepper.js";

const GLIDE_MS = 350;

function colouring({ classes, values }) {
  if (classes) return values.map((value) => (value < 0 ? "#888888" : PALETTE[value % PALETTE.length]));
  const ranks = [...values.keys()].sort((a, b) => values[a] - values[b]);
  const colours = [];
  ranks.forEach((point, rank) => (colours[point] = `hsl(${215 - 19 * Math.round((10 * rank) / values.length)} 68% 52%)`));
  return colours;
}

export function createEmbeddings(actions) {
  const canvas = el("canvas.map", { role: "img", "aria-label": "Map of the evaluation rows" });
  const search = el("input", { type: "search", placeholder: "Search", "aria-label": "Search the texts", oninput: find });
  const [legend, relatives, box] = [el("div.legend"), el("div.relatives"), el("div.lasso", { hidden: true })];
  const stepper = createStepper(show);
  const plot = el("div.plot", {}, canvas, box);
  const element = el("div", {}, el("div.row", {}, stepper.element, search), plot, legend, relatives);
  const tip = tooltip(plot);
  let documents = {}, points, stage, colours, places = [], chosen = null, hovered = null, dragFrom = null, glide;

  let [width, height] = [0, 0];
  // Places run from -999 to 999, which leaves a small margin.
  const pixel = (n) => [(0.5 + places[2 * n] / 2100) * width, (0.5 - places[2 * n + 1] / 2100) * height];
  const pointer = (event) => [event.clientX - canvas.getBoundingClientRect().left, event.clientY - canvas.getBoundingClientRect().top];

  function draw() {
    [width, height] = [canvas.clientWidth, canvas.clientHeight];
    if (!points || !width) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const radius = colours.length > 2000 ? 1.8 : 2.8;
    const dot = (n, size, alpha) => {
      const [x, y] = pixel(n);
      [pen.fillStyle, pen.globalAlpha] = [colours[n], alpha];
      if (size < 2) return pen.fillRect(x - size, y - size, 2 * size, 2 * size);
      pen.beginPath();
      pen.arc(x, y, size, 0, 2 * Math.PI);
      pen.fill();
    };
    colours.forEach((_, n) => dot(n, radius, chosen ? 0.12 : 0.7));
    chosen?.forEach((n) => dot(n, chosen.length < 20 ? 5 : radius + 0.4, 0.95));
    if (hovered !== null) dot(hovered, 6, 1);
    if (!points.related || subject() === null) return;
    Object.assign(pen, { globalAlpha: 1, fillStyle: getComputedStyle(canvas).color, font: "12px sans-serif" });
    for (const n of [subject(), ...Object.values(points.related).flatMap((lists) => lists[subject()])]) pen.fillText(points.texts[n], pixel(n)[0] + 5, pixel(n)[1] - 4);
  }

  /** The word whose relatives are shown: the one under the pointer, or else the first that was chosen. */
  const subject = () => hovered ?? chosen?.[0] ?? null;

  function relate() {
    const line = ([name, lists]) => el("div", {}, el("span.hint", {}, `${name}: `), lists[subject()].map((n) => points.texts[n]).join(", "));
    fill(relatives, points.related && (subject() === null ? el("span.hint", {}, "Point at a word, or search for one.") : [el("b", {}, points.texts[subject()]), Object.entries(points.related).map(line)]));
  }

  function choose(test, reason) {
    const isExact = (n) => Number(points.texts[n] === search.value.trim());
    chosen = test && [...colours.keys()].filter(test).sort((a, b) => isExact(b) - isExact(a));
    relate();
    const rows = (chosen ?? []).map((n) => points.rows?.[n]).filter((row) => row !== undefined);
    actions.select({ stage, rows }, chosen && points.rows && `${figure(chosen.length)} ${chosen.length === 1 ? "point" : "points"} ${reason}`);
    draw();
  }

  function find() {
    const wanted = search.value.trim().toLowerCase();
    choose(wanted ? (n) => points.texts[n].toLowerCase().includes(wanted) : null, "found");
  }

  function describe() {
    const { classes, values } = points;
    const swatch = (background) => el("i.swatch", { style: { background } });
    const entry = (name, value) => el("button.quiet", { onclick: () => choose((n) => values[n] === value, `labelled ${name}`) }, swatch(PALETTE[value % PALETTE.length]), name);
    const range = () => el("span", {}, points.meaning && `${points.meaning}: `, figure(Math.min(...values)), el("i.ramp"), figure(Math.max(...values)));
    fill(legend, classes ? classes.slice(0, 30).map(entry) : range(), el("span.hint", {}, "Drag to select."));
  }

  function show(frame) {
    cancelAnimationFrame(glide);
    if (!documents[frame.points]?.texts || !frame.xy) return;
    const areSame = JSON.stringify(points?.texts) === JSON.stringify(documents[frame.points].texts);
    const from = areSame && !matchMedia("(prefers-reduced-motion)").matches ? places : frame.xy;
    if (!areSame) [chosen, hovered] = [null, null];
    [points, stage] = [{ ...documents[frame.points], ...(frame.values && { values: frame.values }) }, frame.stage];
    colours = colouring(points);
    describe();
    relate();
    const began = performance.now();
    const move = () => {
      const done = Math.min((performance.now() - began) / GLIDE_MS, 1);
      places = frame.xy.map((to, n) => from[n] + (to - from[n]) * done * (2 - done));
      draw();
      if (done < 1) glide = requestAnimationFrame(move);
    };
    move();
  }

  function hover(event) {
    const [x, y] = pointer(event);
    let [best, least] = [null, 150];
    colours.forEach((_, n) => {
      const [atX, atY] = pixel(n);
      const distance = (atX - x) ** 2 + (atY - y) ** 2;
      if (distance < least) [best, least] = [n, distance];
    });
    if (best !== hovered) {
      hovered = best;
      relate();
      draw();
    }
    if (best === null) return tip.hide();
    const image = points.images?.[best]?.startsWith("data:image/") && el("img", { src: points.images[best], alt: "" });
    tip.show(event.clientX, event.clientY, image, el("b", {}, points.classes ? points.classes[points.values[best]] ?? "" : figure(points.values[best])), el("div", {}, points.texts[best]));
  }

  const span = (event) => [0, 1].map((axis) => [dragFrom[axis], pointer(event)[axis]].sort((a, b) => a - b));
  canvas.addEventListener("pointerdown", (event) => {
    dragFrom = pointer(event);
    canvas.setPointerCapture(event.pointerId);
    tip.hide();
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!dragFrom) return points && hover(event);
    const [[left, right], [top, bottom]] = span(event);
    box.hidden = false;
    Object.assign(box.style, { left: `${left}px`, top: `${top}px`, width: `${right - left}px`, height: `${bottom - top}px` });
  });
  canvas.addEventListener("pointerup", (event) => {
    if (!dragFrom || !points) return;
    const [[left, right], [top, bottom]] = span(event);
    [dragFrom, box.hidden] = [null, true];
    const inside = (/** @type {number[]} */ [x, y]) => x >= left && x <= right && y >= top && y <= bottom;
    if (right - left + bottom - top > 6) choose((n) => inside(pixel(n)), "selected");
    else choose(hovered === null ? null : (n) => n === hovered, "selected");
  });
  canvas.addEventListener("pointerleave", () => {
    hovered = null;
    tip.hide();
    if (points) relate();
    draw();
  });
  new ResizeObserver(draw).observe(canvas);

  function update(data) {
    documents = data.points;
    stepper.update(data.frames);
  }

  return { element, update };
}
