// The decoding playground: a prompt, the controls, and text that streams in shaded by probability.
import { PALETTE, shade } from "../colours";
import { type Tooltip, choice, el, fill, roving, setText, tooltip } from "../dom";
import { asKeywords, figure, modelText, percent, snippet, visible } from "../format";
import { type AnsweringModel, type Decoding, type Ending, type Token, type Update, isActive } from "../payloads";
import { bars } from "../views/tables";
import { createControls } from "./controls";
import { createDistribution } from "./distribution";
import type { Context } from "./requests";

const ALTERNATIVES = 6;

interface Result {
  prompt: string;
  settings: Decoding;
  sequences: Token[][];
  model?: AnsweringModel;
}

/** A token that is the more strongly shaded the less the model expected it, with its rivals on hover. */
export function tokenSpan(token: Token, tip: Tooltip, onPick?: () => void): HTMLElement {
  function reveal(): void {
    const box = span.getBoundingClientRect();
    const rivals = token.top.slice(0, ALTERNATIVES).map(([text, logP]): [string, number] => [text, Math.exp(logP)]);
    tip.show(
      box.left,
      box.bottom - 8,
      el("b", {}, `${visible(token.piece)} ${percent(token.p)}`),
      bars(rivals, percent, visible),
    );
  }

  function onfocus(): void {
    reveal();
    onPick?.();
  }

  const style = { background: shade(Math.min(-Math.log10(token.p || 1e-9) / 3, 1) * 0.55, PALETTE[1]) };
  const span = el(
    "span.generated",
    { tabindex: -1, style, onpointerenter: reveal, onpointerleave: tip.hide, onfocus, onblur: tip.hide },
    token.text,
  );
  return span;
}

/** The call that asks the same model in the same way. */
export function codeFor(
  call: string,
  prompt: string,
  settings: Decoding,
  { variant, step, live }: AnsweringModel,
): string {
  const keywords = asKeywords({ ...settings, variant: variant ?? undefined, live: live || undefined });
  const note = live
    ? `# The run is still training, so this uses its newest weights${step === null ? "" : `, and not step ${figure(step)}`}.\n`
    : "";
  return snippet(`${note}${call}.generate(${JSON.stringify(prompt)}, ${keywords})`);
}

export function createGeneration({ setup, kernel, requests, showAttention }: Context): HTMLElement {
  const onkeydown = (event: KeyboardEvent) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && generate();
  const prompt = el("textarea", { rows: 2, "aria-label": "Prompt", onkeydown, oninput: edited }, setup.starter);
  const controls = createControls({ onMove: drawChoices, onSettle: generate }, setup.controls);
  const [distribution, variant] = [createDistribution(), choice("Model", generate)];
  const [output, pins, code] = [roving(el("div.outputs")), el("div.pins"), el("pre.code", { hidden: true })];
  const [cancel, pin] = [el("button", { onclick: abandon }, "Cancel"), el("button", { onclick: pinResult }, "Pin")];
  const buttons = [
    el("button.action", { onclick: generate }, "Generate"),
    cancel,
    pin,
    el("button", { onclick: showCode }, "Show code"),
  ];
  const form = el(
    "div.grow",
    {},
    prompt,
    el("div.row", {}, buttons, variant.element, requests.status),
    code,
    el("div.answer", {}, output, distribution.element),
  );
  const element = el("div.generation", {}, el("div.split", {}, form, controls.element), pins);
  const tip = tooltip(element);
  let shown: Result | null = null;
  let focus: { token: Token; position: number } | null = null;

  function busy(isBusy: boolean): void {
    [cancel.disabled, pin.disabled] = [!isBusy, isBusy || !shown?.model];
  }

  function abandon(): void {
    requests.cancel("Cancelled");
    busy(false);
  }

  function edited(): void {
    requests.cancel();
    [shown, focus] = [null, null];
    busy(false);
    drawChoices();
  }

  function drawCode(): void {
    const live = isActive(kernel.get("models"));
    const model = { variant: variant.value ?? setup.variant ?? null, step: shown?.model?.step ?? null, live };
    setText(code, codeFor(setup.call, prompt.value, controls.settings(), model));
  }

  function drawChoices(): void {
    distribution.update(focus, controls.settings());
    drawCode();
  }

  function showCode(): void {
    code.hidden = !code.hidden;
    if (!code.hidden) navigator.clipboard?.writeText(code.textContent ?? "").catch(() => {});
  }

  function pinResult(): void {
    if (!shown?.model) return;
    const { prompt: asked, sequences, settings, model } = shown;
    const texts = sequences.map((tokens) =>
      el(
        "p.output",
        {},
        el("b", {}, asked),
        tokens.map((token) => tokenSpan(token, tip)),
      ),
    );
    const unpin = el("button.quiet", { "aria-label": "Unpin", onclick: () => card.remove() }, "×");
    const card: HTMLElement = el(
      "div.pin",
      {},
      el("div.row", {}, el("span.hint.grow", {}, modelText(model)), unpin),
      el("code", {}, asKeywords(settings)),
      roving(el("div", {}, texts)),
    );
    pins.append(card);
  }

  function look(token: Token, position: number): void {
    focus = { token, position };
    drawChoices();
  }

  function generate(): void {
    const result: Result = { prompt: prompt.value, settings: controls.settings(), sequences: [] };

    function onUpdate({ draft, sequence = 0, token, attention }: Update): void {
      if (attention !== undefined) return showAttention(attention);
      if (draft !== undefined) return fill(output, el("p.output.draft", {}, el("b", {}, result.prompt), draft));
      if (!token) return;
      if (shown !== result) {
        shown = result;
        tip.hide();
        fill(output);
        look(token, 0);
      }
      while (output.children.length <= sequence) output.append(el("p.output", {}, el("b", {}, result.prompt)));
      const position = (result.sequences[sequence] ??= []).push(token) - 1;
      output.children[sequence].append(tokenSpan(token, tip, () => look(token, position)));
    }

    function onEnd({ model, error }: Ending): void {
      result.model = model;
      if (error) [shown, focus] = [null, null];
      busy(false);
      drawChoices();
    }

    busy(true);
    drawCode();
    requests.play({ texts: [result.prompt], decoding: result.settings, variant: variant.value }, { onUpdate, onEnd });
  }

  function offer(): void {
    variant.offer(kernel.get("models").variants);
    drawChoices();
  }

  kernel.watch("models", offer);
  busy(false);
  offer();
  return element;
}
