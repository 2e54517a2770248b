// A map of rows or words. Points glide from step to step; dragging or searching selects them.
import { colour } from "../colours";
import { el, fill, isPicture, roving, tooltip } from "../dom";
import { figure } from "../format";
import type { MapFrame, MapPoints, RunSections } from "../payloads";
import { createStepper } from "./stepper";
import type { Actions } from "./tables";

const GLIDE_MS = 350;

function colouring({ classes, values }: MapPoints): string[] {
  if (classes) return values.map((value) => (value < 0 ? "#888888" : colour(value)));
  const [low, high] = [Math.min(...values), Math.max(...values)];
  return values.map((value) => `hsl(${215 - 19 * Math.round((10 * (value - low)) / (high - low || 1))} 68% 52%)`);
}

export function createEmbeddings(actions: Actions) {
  const canvas = el("canvas.map", { role: "img", "aria-label": "Map of the evaluation rows" });
  const search = el("input", {
    type: "search",
    placeholder: "Search",
    "aria-label": "Search the texts",
    oninput: find,
  });
  const [legend, relatives, box] = [roving(el("div.legend")), el("div.relatives"), el("div.lasso", { hidden: true })];
  const stepper = createStepper(show);
  const plot = el("div.plot", {}, canvas, box);
  const element = el("div", {}, el("div.row", {}, stepper.element, search), plot, legend, relatives);
  const tip = tooltip(plot);
  let documents: RunSections["embeddings"]["points"] = {};
  let points: MapPoints = { texts: [], values: [] };
  let [stage, colours, places, glide] = ["", [] as string[], [] as number[], 0];
  let chosen: number[] | null = null;
  let hovered: number | null = null;
  let dragFrom: number[] | null = null;

  let [width, height] = [0, 0];
  // Places run from -999 to 999, which leaves a small margin.
  const pixel = (n: number) => [(0.5 + places[2 * n] / 2100) * width, (0.5 - places[2 * n + 1] / 2100) * height];
  const pointer = (event: PointerEvent) => [
    event.clientX - canvas.getBoundingClientRect().left,
    event.clientY - canvas.getBoundingClientRect().top,
  ];

  function draw(): void {
    [width, height] = [canvas.clientWidth, canvas.clientHeight];
    const pen = canvas.getContext("2d");
    if (!pen || !width) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    pen.scale(devicePixelRatio, devicePixelRatio);
    const radius = colours.length > 2000 ? 1.8 : 2.8;
    const dot = (n: number, size: number, alpha: number) => {
      const [x, y] = pixel(n);
      [pen.fillStyle, pen.globalAlpha] = [colours[n], alpha];
      if (size < 2) return pen.fillRect(x - size, y - size, 2 * size, 2 * size);
      pen.beginPath();
      pen.arc(x, y, size, 0, 2 * Math.PI);
      pen.fill();
    };
    colours.forEach((_, n) => dot(n, radius, chosen ? 0.12 : 0.7));
    chosen?.forEach((n, _, all) => dot(n, all.length < 20 ? 5 : radius + 0.4, 0.95));
    if (hovered !== null) dot(hovered, 6, 1);
    const word = subject();
    if (!points.related || word === null) return;
    Object.assign(pen, { globalAlpha: 1, fillStyle: getComputedStyle(canvas).color, font: "12px sans-serif" });
    for (const n of [word, ...Object.values(points.related).flatMap((lists) => lists[word])])
      pen.fillText(points.texts[n], pixel(n)[0] + 5, pixel(n)[1] - 4);
  }

  /** The word whose relatives are shown: the one under the pointer, or else the first that was chosen. */
  const subject = () => hovered ?? chosen?.[0] ?? null;

  function relate(): void {
    const word = subject();
    const line = ([name, lists]: [string, number[][]]) =>
      el("div", {}, el("span.hint", {}, `${name}: `), lists[word ?? 0].map((n) => points.texts[n]).join(", "));
    fill(
      relatives,
      points.related &&
        (word === null
          ? el("span.hint", {}, "Point at a word, or search for one.")
          : [el("b", {}, points.texts[word]), Object.entries(points.related).map(line)]),
    );
  }

  function choose(test: ((n: number) => boolean) | null, reason: string): void {
    const isExact = (n: number) => Number(points.texts[n] === search.value.trim());
    chosen = test && [...colours.keys()].filter(test).sort((a, b) => isExact(b) - isExact(a));
    relate();
    const rows = (chosen ?? []).map((n) => points.rows?.[n]).filter((row) => row !== undefined);
    actions.select(
      { stage, rows },
      chosen && points.rows ? `${figure(chosen.length)} ${chosen.length === 1 ? "point" : "points"} ${reason}` : null,
    );
    draw();
  }

  function find(): void {
    const wanted = search.value.trim().toLowerCase();
    choose(wanted ? (n) => points.texts[n].toLowerCase().includes(wanted) : null, "found");
  }

  function describe(): void {
    const { classes, values } = points;
    const swatch = (background: string) => el("i.swatch", { style: { background } });
    const entry = (name: string, value: number) =>
      el(
        "button.quiet",
        { tabindex: -1, onclick: () => choose((n) => values[n] === value, `labelled ${name}`) },
        swatch(colour(value)),
        name,
      );
    const range = () =>
      el(
        "span",
        {},
        points.meaning && `${points.meaning}: `,
        figure(Math.min(...values)),
        el("i.ramp"),
        figure(Math.max(...values)),
      );
    fill(legend, classes ? classes.map(entry) : range(), el("span.hint", {}, "Drag to select."));
  }

  function show(frame: MapFrame): void {
    cancelAnimationFrame(glide);
    const [described, { xy }] = [documents[frame.points], frame];
    if (!described?.texts || !xy) return;
    const areSame = JSON.stringify(points.texts) === JSON.stringify(described.texts);
    const from = areSame && !matchMedia("(prefers-reduced-motion)").matches ? places : xy;
    if (!areSame) [chosen, hovered] = [null, null];
    [points, stage] = [{ ...described, ...(frame.values && { values: frame.values }) }, frame.stage];
    colours = colouring(points);
    describe();
    relate();
    const began = performance.now();
    const move = () => {
      const done = Math.min((performance.now() - began) / GLIDE_MS, 1);
      places = xy.map((to, n) => from[n] + (to - from[n]) * done * (2 - done));
      draw();
      if (done < 1) glide = requestAnimationFrame(move);
    };
    move();
  }

  function hover(event: PointerEvent): void {
    const [x, y] = pointer(event);
    let best: number | null = null;
    let least = 150;
    for (const n of colours.keys()) {
      const [atX, atY] = pixel(n);
      const distance = (atX - x) ** 2 + (atY - y) ** 2;
      if (distance < least) [best, least] = [n, distance];
    }
    if (best !== hovered) {
      hovered = best;
      relate();
      draw();
    }
    if (best === null) return tip.hide();
    const image = isPicture(points.images?.[best]) && el("img", { src: points.images[best], alt: "" });
    tip.show(
      event.clientX,
      event.clientY,
      image,
      el("b", {}, points.classes ? (points.classes[points.values[best]] ?? "") : figure(points.values[best])),
      el("div", {}, points.texts[best]),
    );
  }

  const span = (event: PointerEvent) =>
    [0, 1].map((axis) => [dragFrom?.[axis] ?? 0, pointer(event)[axis]].sort((a, b) => a - b));
  canvas.addEventListener("pointerdown", (event) => {
    dragFrom = pointer(event);
    canvas.setPointerCapture(event.pointerId);
    tip.hide();
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!dragFrom) return hover(event);
    const [[left, right], [top, bottom]] = span(event);
    box.hidden = false;
    Object.assign(box.style, {
      left: `${left}px`,
      top: `${top}px`,
      width: `${right - left}px`,
      height: `${bottom - top}px`,
    });
  });
  canvas.addEventListener("pointerup", (event) => {
    if (!dragFrom) return;
    const [[left, right], [top, bottom]] = span(event);
    [dragFrom, box.hidden] = [null, true];
    const inside = ([x, y]: number[]) => x >= left && x <= right && y >= top && y <= bottom;
    if (right - left + bottom - top > 6) choose((n) => inside(pixel(n)), "selected");
    else choose(hovered === null ? null : (n) => n === hovered, "selected");
  });
  canvas.addEventListener("pointerleave", () => {
    hovered = null;
    tip.hide();
    relate();
    draw();
  });
  new ResizeObserver(draw).observe(canvas);

  function update(data: RunSections["embeddings"]): void {
    documents = data.points;
    stepper.update(data.frames);
  }

  return { element, update };
}
