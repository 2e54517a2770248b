// The playground of a model that predicts: boxes to type in, and the answer as you type.
import { el, fill, percent } from "./dom.js";
import { bars, marked } from "./tables.js";

const PAUSE_MS = 200;

export function createPrediction(setup, requests, showAttention) {
  const result = el("div.result", { "aria-live": "polite" });
  let pause;
  const typed = () => {
    clearTimeout(pause);
    pause = setTimeout(predict, PAUSE_MS);
  };
  const isRow = Boolean(setup.values);
  const boxes = setup.fields.map((name, n) =>
    isRow
      ? el("input", { type: "text", value: setup.values[n], "aria-label": name, oninput: typed })
      : el("textarea", { rows: 2, "aria-label": name, placeholder: `Type ${name} here`, oninput: typed }, n ? "" : setup.starter),
  );

  function onUpdate(update) {
    if (update.attention !== undefined) return showAttention(update.attention);
    const { headline, pieces, ranking, bars: groups = [] } = update.result;
    const ranked = ranking && el("table", {}, ranking.map(([text, score]) => el("tr", {}, el("td.number", {}, score.toFixed(3)), el("td", {}, text))));
    fill(result, ranked, headline && el("p.headline", {}, headline), pieces && el("p.output", {}, marked(pieces)), el("div.tables", {}, groups.map((group) => bars(group, undefined, percent))));
  }

  function predict() {
    const texts = boxes.map((box) => box.value);
    if (isRow || texts.every((text) => text.trim())) requests.play({ texts, decoding: {} }, { onUpdate });
  }

  predict();
  const fields = isRow ? el("div.fields", {}, boxes.map((box, n) => el("label", {}, el("span.hint", {}, setup.fields[n]), box))) : boxes;
  return el("div", {}, fields, result, requests.status);
}
