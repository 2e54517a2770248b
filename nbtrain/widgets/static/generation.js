// The decoding playground: a prompt, the controls, and text that streams in shaded by probability.
import { PALETTE, el, fill, percent, shade, tooltip, visible } from "./dom.js";
import { bars } from "./tables.js";
import { asKeywords, createControls } from "./controls.js";
import { createDistribution } from "./distribution.js";

const ALTERNATIVES = 6;

/** A token that is the more strongly shaded the less the model expected it, with its rivals on hover. */
export function tokenSpan(token, tip, onPick) {
  const reveal = () => {
    const box = span.getBoundingClientRect();
    const rivals = token.top.slice(0, ALTERNATIVES).map(([text, logP]) => [text, Math.exp(logP)]);
    tip.show(box.left, box.bottom - 8, el("b", {}, `${visible(token.piece)} ${percent(token.p)}`), bars(rivals, visible, percent));
  };
  const span = el(
    "span.generated",
    {
      tabindex: 0,
      style: { background: shade(Math.min(-Math.log10(token.p || 1e-9) / 3, 1) * 0.55, PALETTE[1]) },
      onpointerenter: reveal,
      onpointerleave: tip.hide,
      onfocus: () => { reveal(); onPick?.(); },
      onblur: tip.hide,
    },
    token.text,
  );
  return span;
}

function codeFor(setup, prompt, settings, step) {
  if (setup.call) return `${setup.call}.generate(${JSON.stringify(prompt)}, ${asKeywords(typeof step === "number" ? { ...settings, live: true } : settings)})`;
  const { seed, ...keywords } = settings;
  return [
    "import transformers",
    `generate = transformers.pipeline("text-generation", ${JSON.stringify(setup.title)})`,
    ...(seed === undefined ? [] : [`transformers.set_seed(${seed})`]),
    `generate(${JSON.stringify(prompt)}, ${asKeywords(keywords)})`,
  ].join("\n");
}

export function createGeneration(setup, requests, showAttention) {
  const prompt = el("textarea", { rows: 2, "aria-label": "Prompt", onkeydown: (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && generate() }, setup.starter);
  const controls = createControls({ onMove: drawChoices, onSettle: generate }, setup.controls);
  const distribution = createDistribution();
  const [output, pins, code] = [el("div.outputs"), el("div.pins"), el("pre.code", { hidden: true })];
  const button = (label, onclick) => el("button", { onclick }, label);
  const [cancel, pin] = [button("Cancel", () => { requests.cancel(); busy(false); }), button("Pin", pinResult)];
  const toolbar = el("div.row", {}, el("button.action", { onclick: generate }, "Generate"), cancel, pin, button("Show code", showCode), requests.status);
  const element = el("div.generation", {}, el("div.split", {}, el("div.grow", {}, prompt, toolbar, code, output, distribution.element), controls.element), pins);
  const tip = tooltip(element);
  let shown = null, focus = null;

  function busy(isBusy) {
    [cancel.disabled, pin.disabled] = [!isBusy, isBusy || !shown];
  }

  function drawChoices() {
    distribution.update(focus?.token, controls.settings(), focus?.position);
    if (!code.hidden) code.textContent = codeFor(setup, prompt.value, controls.settings(), shown?.step);
  }

  function showCode() {
    code.hidden = !code.hidden;
    drawChoices();
    if (!code.hidden) navigator.clipboard?.writeText(code.textContent).catch(() => {});
  }

  function pinResult() {
    const texts = shown.sequences.map((tokens) => el("p.output", {}, el("b", {}, shown.prompt), tokens.map((token) => tokenSpan(token, tip))));
    const card = el("div.pin", {}, el("div.row", {}, el("code.grow", {}, asKeywords(shown.settings)), el("button.quiet", { "aria-label": "Unpin", onclick: () => card.remove() }, "×")), texts);
    pins.append(card);
  }

  function generate() {
    const result = { prompt: prompt.value, settings: controls.settings(), sequences: [] };
    const paragraph = () => el("p.output", {}, el("b", {}, result.prompt));
    function onUpdate({ draft, sequence, token, attention }) {
      if (attention !== undefined) return showAttention(attention);
      if (draft !== undefined) return fill(output, el("p.output.draft", {}, el("b", {}, result.prompt), draft));
      if (shown !== result) {
        [shown, focus] = [result, { token, position: 0 }];
        tip.hide();
        fill(output);
        drawChoices();
      }
      while (output.children.length <= sequence) output.append(paragraph());
      const position = (result.sequences[sequence] ??= []).push(token) - 1;
      output.children[sequence].append(tokenSpan(token, tip, () => { focus = { token, position }; drawChoices(); }));
    }
    busy(true);
    requests.play({ texts: [result.prompt], decoding: result.settings }, { onUpdate, onEnd: ({ step }) => { result.step = step; busy(false); drawChoices(); } });
  }

  busy(false);
  drawChoices();
  return element;
}
