// Attention of a text on itself, of a translation on its source, or of a caption on an image.
import { shade } from "../colours";
import { type Attributes, choice, el, fill, isPicture, roving, tooltip } from "../dom";
import { percent, visible } from "../format";
import type { AttentionExample } from "../payloads";

const TOKEN_PIXELS = 11;

function decodeWeights(example: AttentionExample): Float32Array {
  const bytes = Uint8Array.from(atob(example.weights), (character) => character.charCodeAt(0));
  return Float32Array.from(bytes, (byte) => (byte / 255) ** 2);
}

function paint(
  canvas: HTMLCanvasElement,
  values: Float32Array,
  columns: number,
  rows: number,
  [red, green, blue]: number[],
  alpha: (value: number) => number,
): HTMLCanvasElement {
  Object.assign(canvas, { width: columns, height: rows });
  const image = new ImageData(columns, rows);
  values.forEach((value, n) => image.data.set([red, green, blue, 255 * alpha(value)], 4 * n));
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}

export function createAttention() {
  const [text, layer, head] = [choice("Example", open), choice("Layer", draw), choice("Head", draw)];
  const [queryRow, keyRow] = [
    roving(el("div.tokens.queries", { onpointerleave: () => example.image && point(null) })),
    el("div.tokens.keys"),
  ];
  const [matrix, veil, picture] = [
    el("canvas.heat", { role: "img", "aria-label": "Attention matrix" }),
    el("canvas.veil"),
    el("img", { alt: "" }),
  ];
  const scene = el("div.scene", {}, picture, veil);
  const [reading, overview] = [el("div.hint", { "aria-live": "polite" }), roving(el("div.overview"))];
  const [rowNames, columnNames] = [el("div.names"), el("div.names.down")];
  const map = el(
    "div.axes.heatmap",
    {},
    el("span"),
    el("span"),
    el("span.hint", {}, "attends to →"),
    el("span"),
    el("span"),
    columnNames,
    el("span.hint.down", {}, "this token →"),
    rowNames,
    matrix,
  );
  const element = el(
    "div.attention",
    {},
    el("div.row", {}, text.element, layer.element, head.element),
    el("div.split", {}, scene, el("div.grow", {}, queryRow, keyRow, reading, overview), map),
  );
  const tip = tooltip(element);
  let examples: AttentionExample[] = [];
  let example: AttentionExample, weights: Float32Array, shown: Float32Array;
  let pointed: number | null = null;
  const keys = () => example.keys ?? example.queries;

  /** One head's weights, or the mean of a layer's for head -1. */
  function slice(inLayer: number, ofHead: number): Float32Array {
    const [, heads, rows, columns] = example.shape;
    const start = (index: number) => (inLayer * heads + index) * rows * columns;
    if (ofHead >= 0) return weights.subarray(start(ofHead), start(ofHead + 1));
    const mean = new Float32Array(rows * columns);
    for (let index = 0; index < heads; index++) slice(inLayer, index).forEach((value, n) => (mean[n] += value / heads));
    return mean;
  }

  function heat(canvas: HTMLCanvasElement, values: Float32Array): HTMLCanvasElement {
    return paint(canvas, values, example.shape[3], example.shape[2], [47, 126, 216], (value) =>
      Math.min(1.3 * Math.sqrt(value), 1),
    );
  }

  function point(query: number | null): void {
    pointed = query;
    const columns = example.shape[3];
    const row = query === null ? null : shown.subarray(query * columns, (query + 1) * columns);
    const most = row ? Math.max(...row) || 1 : 1;
    [...queryRow.children].forEach((chip, n) => chip.classList.toggle("nbt-pointed", n === query));
    veil.hidden = !row;
    reading.textContent = example.image
      ? "Point at a word to see where the model looked."
      : "Point at a token to see where it attends.";
    if (example.grid)
      return void (
        row && paint(veil, row, example.grid[1], example.grid[0], [0, 0, 0], (value) => 0.85 * (1 - value / most))
      );
    (example.keys ? keyRow : queryRow)
      .querySelectorAll("span")
      .forEach((chip, n) => (chip.style.background = row ? shade((0.75 * row[n]) / most) : ""));
    if (!row || query === null) return;
    const strongest = [...row.keys()].sort((a, b) => row[b] - row[a]).slice(0, 3);
    reading.textContent = `${example.queries[query].trim()} attends to ${strongest.map((n) => `${keys()[n].trim()} ${percent(row[n])}`).join(", ")}`;
  }

  function draw(): void {
    shown = slice(layer.index, head.index - 1);
    heat(matrix, shown);
    [...overview.querySelectorAll("button")].forEach(
      (button, n) =>
        (button.ariaPressed = String(head.index > 0 && n === layer.index * example.shape[1] + head.index - 1)),
    );
    point(pointed !== null && pointed < example.shape[2] ? pointed : null);
  }

  function open(): void {
    example = examples[text.index];
    weights = decodeWeights(example);
    const [layers, heads] = example.shape;
    const numbers = (count: number) => Array.from({ length: count }, (_, n) => n);
    layer.offer(numbers(layers).map((n) => String(n + 1)));
    head.offer(["mean", ...(heads > 1 ? numbers(heads).map((n) => String(n + 1)) : [])]);
    const chip = (token: string, attributes: Attributes) =>
      el("span.token", attributes, token.trim() || visible(token));
    fill(
      queryRow,
      example.queries.map((token, n) =>
        chip(token, { tabindex: -1, onpointerenter: () => point(n), onfocus: () => point(n) }),
      ),
    );
    fill(
      keyRow,
      (example.keys ?? []).map((token) => chip(token, {})),
    );
    [scene.hidden, map.hidden, overview.hidden] = [!example.image, Boolean(example.image), layers * heads < 2];
    if (isPicture(example.image)) picture.src = example.image;
    const named = (tokens: string[]) => tokens.map((token) => el("span", {}, token.trim() || visible(token)));
    matrix.style.width = `${TOKEN_PIXELS * keys().length}px`;
    matrix.style.height = `${TOKEN_PIXELS * example.queries.length}px`;
    fill(rowNames, named(example.queries));
    fill(columnNames, named(keys()));
    const thumbnail = (l: number, h: number) =>
      el(
        "button",
        {
          tabindex: -1,
          title: `Layer ${l + 1}, head ${h + 1}`,
          onclick: () => {
            [layer.index, head.index] = [l, h + 1];
            draw();
          },
        },
        heat(el("canvas"), slice(l, h)),
      );
    overview.style.gridTemplateColumns = `auto repeat(${heads}, minmax(0, 56px))`;
    fill(
      overview,
      numbers(layers).map((l) => [el("span.hint", {}, `layer ${l + 1}`), numbers(heads).map((h) => thumbnail(l, h))]),
    );
    draw();
  }

  matrix.addEventListener("pointermove", (event) => {
    const box = matrix.getBoundingClientRect();
    const at = (offset: number, size: number, count: number) =>
      Math.min(Math.max(Math.floor((offset / size) * count), 0), count - 1);
    const [query, key] = [
      at(event.clientY - box.top, box.height, example.shape[2]),
      at(event.clientX - box.left, box.width, example.shape[3]),
    ];
    point(query);
    tip.show(
      event.clientX,
      event.clientY,
      `${example.queries[query]} → ${keys()[key]} `,
      el("b", {}, percent(shown[query * example.shape[3] + key])),
    );
  });
  matrix.addEventListener("pointerleave", tip.hide);

  function update(next: AttentionExample[]): void {
    examples = next;
    text.offer(examples.map(({ title }) => (title.length > 50 ? `${title.slice(0, 49)}…` : title)));
    open();
  }

  return { element, update };
}
