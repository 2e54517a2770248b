// The playground of a captioner: choose or upload an image, and point at the words of its caption.
import { messageOf } from "../api";
import { el } from "../dom";
import type { Update } from "../payloads";
import { createAttention } from "../views/attention";
import { createControls } from "./controls";
import { type Context, afterTyping } from "./requests";

const [UPLOAD_BYTES, UPLOAD_SIDE] = [50e6, 1024];

/** Upright, on white and scaled down, so that any photo fits in one message to the kernel. */
async function readUpload(file: File): Promise<string> {
  if (file.size > UPLOAD_BYTES)
    throw new Error(`${file.name} is over ${UPLOAD_BYTES / 1e6} MB. Pass its path to the run's predict instead.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(
      `This browser cannot read ${file.name}. Choose a JPEG or PNG, or pass its path to the run's predict.`,
    );
  });
  const scale = Math.min(UPLOAD_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const canvas = el("canvas", { width: Math.ceil(bitmap.width * scale), height: Math.ceil(bitmap.height * scale) });
  const pen = Object.assign(canvas.getContext("2d") as CanvasRenderingContext2D, {
    fillStyle: "white",
    imageSmoothingQuality: "high",
  });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.95);
}

export function createCaptioning({ setup, kernel, requests }: Context): HTMLElement {
  const { examples = [], prompts } = setup;
  const [headline, problem, plain] = [
    el("p.headline", { "aria-live": "polite" }),
    el("p.error", { role: "alert" }),
    el("img.photo", { alt: "", hidden: true }),
  ];
  const crop = el("p.hint", { hidden: true }, "The model sees only the middle of this image, without its edges.");
  const attention = createAttention();
  const controls = createControls({ onSettle: describe }, setup.controls);
  const upload = el("input", { type: "file", accept: "image/*", "aria-label": "Upload an image", onchange: uploaded });
  const prompt = el(
    "textarea",
    { rows: 1, "aria-label": "Prompt", placeholder: "Ask about the image", oninput: afterTyping(requests, describe) },
    setup.prompt,
  );
  const buttons = examples.map((uri, n) =>
    el("button", { "aria-label": `Example ${n + 1}`, onclick: () => example(n) }, el("img", { src: uri, alt: "" })),
  );
  let image = "";

  function take(uri: string): void {
    [image, problem.textContent] = [uri, ""];
    describe();
  }

  function example(n: number): void {
    prompt.value = prompts?.[n] ?? prompt.value;
    take(examples[n]);
  }

  function uploaded(): void {
    const file = upload.files?.[0];
    upload.value = ""; // Or choosing the same file again would be no change.
    if (!file) return;
    readUpload(file).then(take, (error) => {
      [image, problem.textContent] = ["", messageOf(error)];
      requests.cancel();
    });
  }

  function onUpdate({ caption = "", looks, cropped }: Update): void {
    headline.textContent = caption;
    [attention.element.hidden, plain.hidden, plain.src, crop.hidden] = [!looks, Boolean(looks), image, !cropped];
    if (looks) attention.update([looks]);
  }

  function describe(): void {
    if (!image || (prompts && !prompt.value.trim())) return requests.cancel();
    requests.play(
      { texts: setup.prompt === undefined ? [image] : [image, prompt.value], decoding: controls.settings() },
      { onUpdate },
    );
  }

  attention.element.hidden = true;
  kernel.watch("models", describe);
  if (examples.length) example(0);
  const picker = [
    el("div.examples", {}, buttons),
    setup.prompt !== undefined && prompt,
    el("div.row", {}, upload, requests.status),
    problem,
  ];
  return el(
    "div.split",
    {},
    el("div.grow", {}, picker, el("div.answer", {}, headline, attention.element, plain, crop)),
    controls.element,
  );
}
