// The playground of a translator: one sentence through two variants, with their differences marked.
import { choice, el, fill } from "../dom";
import { modelText, sizeText } from "../format";
import type { Ending, Update } from "../payloads";
import { marked } from "../views/tables";
import { createControls } from "./controls";
import { type Context, afterTyping } from "./requests";

export function createTranslation({ setup, kernel, requests, showAttention }: Context): HTMLElement {
  const source = el(
    "textarea",
    { rows: 2, "aria-label": "Sentence", oninput: afterTyping(requests, translate) },
    setup.starter,
  );
  const controls = createControls({ onSettle: translate }, setup.controls);
  const sides = ["Left", "Right"].map((label) => {
    const [variant, text, facts] = [choice(label, translate), el("p.output", { "aria-live": "polite" }), el("p.hint")];
    return { variant, text, facts, element: el("div.pin", {}, variant.element, el("div.answer", {}, text, facts)) };
  });
  let isPair = false;

  function ask(n: number, texts: string[], next?: () => void): void {
    const { variant, facts } = sides[n];
    let [name, measures] = ["", ""];

    function onUpdate({ translation, attention }: Update): void {
      if (attention && !next) showAttention(attention);
      if (!translation) return;
      [name, measures] = [
        translation.name,
        `${sizeText(translation.bytes)}, ${Math.round(1000 * translation.seconds)} ms`,
      ];
      if (n) translation.marked.forEach((pieces, side) => fill(sides[side].text, marked(pieces)));
      else fill(sides[0].text, translation.text);
    }

    function onEnd({ error, model }: Ending): void {
      if (error || !model) return;
      facts.textContent = `${modelText({ ...model, variant: name })}, ${measures}`;
      requests.status.textContent = ""; // Each side names its own model.
      next?.();
    }

    requests.play({ texts, decoding: controls.settings(), variant: variant.value }, { onUpdate, onEnd });
  }

  function translate(): void {
    const sentence = source.value;
    for (const { text, facts } of sides) [text.textContent, facts.textContent] = ["", ""];
    if (!sentence.trim()) return requests.cancel();
    ask(0, [sentence], isPair ? () => ask(1, [sentence, sides[0].text.textContent ?? ""]) : undefined);
  }

  /** Variants arrive while the run goes on, and both sides are then asked again. */
  function offer(): void {
    const { variants } = kernel.get("models");
    const [names, wasPair] = [variants.length ? [...new Set(["base", ...variants])] : [], isPair];
    isPair = names.length > 1;
    sides.forEach(({ variant }) => variant.offer(names));
    if (isPair && !wasPair) sides[1].variant.index = 1;
    sides[1].element.hidden = !isPair;
    translate();
  }

  kernel.watch("models", offer);
  offer();
  return el(
    "div.split",
    {},
    el(
      "div.grow",
      {},
      source,
      requests.status,
      el(
        "div.pins",
        {},
        sides.map((side) => side.element),
      ),
    ),
    controls.element,
  );
}
