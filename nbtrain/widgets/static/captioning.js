// The playground of a captioner: choose or upload an image, and point at the words of its caption.
import { el } from "./dom.js";
import { createAttention } from "./attention.js";
import { createControls } from "./controls.js";

const UPLOAD_BYTES = 50e6;
const UPLOAD_SIDE = 1024;

/** Upright, on white and scaled down, so that any photo fits in one message to the kernel. */
async function readUpload(file) {
  if (file.size > UPLOAD_BYTES) throw new Error(`${file.name} is over ${UPLOAD_BYTES / 1e6} MB. Pass its path to run.predict instead.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`This browser cannot read ${file.name}. Choose a JPEG or PNG, or pass its path to run.predict.`);
  });
  const scale = Math.min(UPLOAD_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  const canvas = el("canvas", { width: Math.ceil(bitmap.width * scale), height: Math.ceil(bitmap.height * scale) });
  const pen = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", 0.95);
}

export function createCaptioning(setup, requests) {
  const [headline, problem, plain] = [el("p.headline", { "aria-live": "polite" }), el("p.error", { role: "alert" }), el("img.photo", { alt: "", hidden: true })];
  const attention = createAttention();
  const controls = createControls({ onMove() {}, onSettle: () => image && describe(image) }, setup.controls);
  const upload = el("input", { type: "file", accept: "image/*", "aria-label": "Upload an image", onchange: uploaded });
  const examples = setup.examples.map((uri, n) => el("button", { "aria-label": `Example ${n + 1}`, onclick: () => describe(uri) }, el("img", { src: uri, alt: "" })));
  let image = null;

  function uploaded() {
    if (upload.files[0]) readUpload(upload.files[0]).then(describe, (error) => (problem.textContent = error.message));
  }

  function onUpdate({ caption, looks }) {
    headline.textContent = caption;
    [attention.element.hidden, plain.hidden, plain.src] = [!looks, Boolean(looks), image];
    if (looks) attention.update([looks]);
  }

  function describe(uri) {
    [image, problem.textContent] = [uri, ""];
    requests.play({ texts: [uri], decoding: controls.settings() }, { onUpdate });
  }

  attention.element.hidden = true;
  if (setup.examples.length) describe(setup.examples[0]);
  const picker = [el("div.examples", {}, examples), el("div.row", {}, upload, requests.status), problem];
  return el("div.split", {}, el("div.grow", {}, picker, headline, attention.element, plain), controls.element);
}
