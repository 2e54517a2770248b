// The decoding controls. Their settings are the keywords of transformers' generate, plus seed.
import { el } from "../dom";
import type { ControlsSetup, Decoding } from "../payloads";

const STRATEGIES = ["sampling", "greedy", "beam"];
/** It sends no settings, so that each model decodes as it does in predict. It is offered where a playground starts on it. */
const DEFAULT = "default";

type Slider = [
  keyword: string,
  label: string,
  min: number,
  max: number,
  step: number,
  usual: number,
  off: number | null,
  strategies: string[],
];

const SLIDERS: Slider[] = [
  ["temperature", "Temperature", 0.05, 2, 0.05, 0.8, null, ["sampling"]],
  ["top_k", "Top-k", 0, 200, 1, 50, null, ["sampling"]],
  ["top_p", "Top-p", 0.05, 1, 0.01, 0.95, null, ["sampling"]],
  ["min_p", "Min-p", 0, 0.5, 0.01, 0, 0, ["sampling"]],
  ["num_beams", "Beams", 2, 20, 1, 4, null, ["beam"]],
  ["length_penalty", "Length penalty", -2, 3, 0.1, 1, 1, ["beam"]],
  ["num_return_sequences", "Sequences", 1, 5, 1, 1, 1, ["sampling", "beam"]],
  ["repetition_penalty", "Repetition penalty", 1, 2, 0.05, 1, 1, STRATEGIES],
  ["no_repeat_ngram_size", "No-repeat n-gram", 0, 6, 1, 0, 0, STRATEGIES],
  ["min_new_tokens", "Min new tokens", 0, 200, 1, 0, 0, STRATEGIES],
  ["max_new_tokens", "Max new tokens", 1, 400, 1, 40, null, STRATEGIES],
];

/** `onMove` fires all through a drag, and `onSettle` at its end. */
export function createControls(
  { onMove, onSettle = () => {} }: { onMove?(): void; onSettle?(): void },
  { start = {}, without = [] }: ControlsSetup = {},
) {
  let strategy = start.strategy ?? STRATEGIES[0];
  const offered = strategy === DEFAULT ? [DEFAULT, ...STRATEGIES] : STRATEGIES;
  const buttons = offered.map((name) =>
    el("button", { onclick: () => use(name) }, name[0].toUpperCase() + name.slice(1)),
  );
  const sliders = SLIDERS.filter(([keyword]) => !without.includes(keyword)).map(
    ([keyword, label, min, max, step, usual, off, strategies]) => {
      const input = el("input", {
        type: "range",
        min,
        max,
        step,
        value: start[keyword] ?? usual,
        "aria-label": label,
        oninput: moved,
        onchange: onSettle,
      });
      const output = el("output");
      return {
        keyword,
        off,
        strategies,
        input,
        output,
        element: el("label.slider", {}, el("span", {}, label), output, input),
      };
    },
  );
  const seed = el("input", {
    type: "number",
    min: 0,
    max: 2 ** 31,
    value: 0,
    "aria-label": "Seed",
    oninput: moved,
    onchange: onSettle,
  });
  const seedField = el("label.field", {}, "Seed", seed);

  function refresh(): void {
    buttons.forEach((button, n) => (button.ariaPressed = String(offered[n] === strategy)));
    seedField.hidden = strategy !== "sampling";
    for (const { keyword, strategies, input, output, element } of sliders) {
      element.hidden = !strategies.includes(strategy);
      output.textContent = keyword === "top_k" && input.value === "0" ? "off" : input.value;
    }
  }

  function moved(): void {
    refresh();
    onMove?.();
  }

  function use(name: string): void {
    strategy = name;
    moved();
    onSettle();
  }

  function settings(): Decoding {
    if (strategy === DEFAULT) return {};
    const used = sliders.filter(
      ({ off, strategies, input }) => strategies.includes(strategy) && input.valueAsNumber !== off,
    );
    const chosen = Object.fromEntries(used.map(({ keyword, input }) => [keyword, input.valueAsNumber]));
    if (chosen.num_return_sequences > chosen.num_beams) chosen.num_return_sequences = chosen.num_beams;
    if (chosen.min_new_tokens > chosen.max_new_tokens) chosen.min_new_tokens = chosen.max_new_tokens;
    return strategy === "sampling"
      ? { do_sample: true, ...chosen, seed: Math.min(Math.max(Math.trunc(Number(seed.value)), 0), 2 ** 31) }
      : { do_sample: false, ...chosen };
  }

  refresh();
  const strategies = el("div.segments", { role: "group", "aria-label": "Strategy" }, buttons);
  return {
    element: el(
      "div.controls",
      {},
      strategies,
      sliders.map((slider) => slider.element),
      seedField,
    ),
    settings,
  };
}
