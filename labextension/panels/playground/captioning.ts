// The playground of a captioner: choose or upload an image, and point at the words of its caption.
import { el } from "../dom";
import type { Update } from "../payloads";
import { createAttention } from "../views/attention";
import { createControls } from "./controls";
import { asAsked, createPicker } from "./picker";
import { type Context, afterTyping } from "./requests";

export function createCaptioning({ setup, kernel, requests }: Context): HTMLElement {
  const { examples = [], prompts } = setup;
  const [headline, plain] = [el("p.headline", { "aria-live": "polite" }), el("img.photo", { alt: "", hidden: true })];
  const crop = el("p.hint", { hidden: true }, "The model sees only the middle of this image, without its edges.");
  const attention = createAttention();
  const controls = createControls({ onSettle: describe }, setup.controls);
  const picker = createPicker(examples, take);
  const prompt = el(
    "textarea",
    { rows: 1, "aria-label": "Prompt", placeholder: "Ask about the image", oninput: afterTyping(requests, describe) },
    setup.prompt,
  );
  let [image, asked] = ["", ""];

  function take(uri: string, example?: number): void {
    if (example !== undefined) prompt.value = prompts?.[example] ?? prompt.value;
    [image, asked] = [uri, asAsked(uri, example)];
    describe();
  }

  function onUpdate({ caption = "", looks, cropped }: Update): void {
    headline.textContent = caption;
    [attention.element.hidden, plain.hidden, plain.src, crop.hidden] = [!looks, Boolean(looks), image, !cropped];
    if (looks) attention.update([looks]);
  }

  function describe(): void {
    if (!image || (prompts && !prompt.value.trim())) return requests.cancel();
    requests.play(
      { texts: setup.prompt === undefined ? [asked] : [asked, prompt.value], decoding: controls.settings() },
      { onUpdate },
    );
  }

  attention.element.hidden = true;
  kernel.watch("models", describe);
  if (examples.length) take(examples[0], 0);
  const inputs = [
    picker.examples,
    setup.prompt !== undefined && prompt,
    el("div.row", {}, picker.upload, requests.status),
    picker.problem,
  ];
  return el(
    "div.split",
    {},
    el("div.grow", {}, inputs, el("div.answer", {}, headline, attention.element, plain, crop)),
    controls.element,
  );
}
