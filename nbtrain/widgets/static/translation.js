// The playground of a translator: one sentence through two variants, with their differences marked.
import { choice, el, fill, sizeText } from "./dom.js";
import { createControls } from "./controls.js";
import { marked } from "./tables.js";

const TYPING_MS = 300;

export function createTranslation(setup, requests, showAttention) {
  const variants = [...new Set(["base", ...(setup.variants ?? [])])];
  const isPair = setup.variants?.length > 1;
  let pause;
  const source = el("textarea", { rows: 2, "aria-label": "Sentence", oninput: () => { clearTimeout(pause); pause = setTimeout(translate, TYPING_MS); } }, setup.starter);
  const controls = createControls({ onMove() {}, onSettle: translate }, setup.controls);
  const sides = (isPair ? ["Left", "Right"] : ["Model"]).map((label, n) => {
    const [variant, text, facts] = [choice(label, translate), el("p.output", { "aria-live": "polite" }), el("p.hint")];
    variant.offer(isPair ? variants : []);
    variant.index = n;
    return { variant, text, facts, element: el("div.pin", {}, variant.element, text, facts) };
  });

  function ask(n, texts, onEnd) {
    function onUpdate({ translation, attention }) {
      if (attention) return n === sides.length - 1 && showAttention(attention);
      sides[n].facts.textContent = `${translation.name}, ${sizeText(translation.bytes)}, ${Math.round(1000 * translation.seconds)} ms`;
      if (n) translation.marked.forEach((pieces, side) => fill(sides[side].text, marked(pieces)));
      else fill(sides[0].text, translation.text);
    }
    requests.play({ texts, decoding: controls.settings(), variant: isPair ? variants[sides[n].variant.index] : null }, { onUpdate, onEnd });
  }

  function translate() {
    const sentence = source.value;
    if (!sentence.trim()) return;
    sides.forEach((side) => fill(side.text));
    ask(0, [sentence], ({ error }) => isPair && !error && ask(1, [sentence, sides[0].text.textContent]));
  }

  translate();
  return el("div.split", {}, el("div.grow", {}, source, requests.status, el("div.pins", {}, sides.map((side) => side.element))), controls.element);
}
