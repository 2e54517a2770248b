// Choose one of a run's images, or upload one.
import { messageOf } from "../api";
import { el } from "../dom";

const [UPLOAD_BYTES, WHOLE_BYTES, UPLOAD_SIDE] = [50e6, 6e6, 2048];

/** An example is shown as a thumbnail, and the model reads the image itself. */
export const asAsked = (uri: string, example?: number): string => (example === undefined ? uri : `example:${example}`);

/** The file itself, as `predict` would read it. Only one that would not fit in a message is scaled down. */
async function readUpload(file: File): Promise<string> {
  if (file.size > UPLOAD_BYTES)
    throw new Error(`${file.name} is over ${UPLOAD_BYTES / 1e6} MB. Pass its path to the run's predict instead.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(
      `This browser cannot read ${file.name}. Choose a JPEG or PNG, or pass its path to the run's predict.`,
    );
  });
  if (file.size <= WHOLE_BYTES && /^image\/(jpeg|png|webp)$/.test(file.type))
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      [reader.onload, reader.onerror] = [() => resolve(String(reader.result)), () => reject(reader.error)];
      reader.readAsDataURL(file);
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

/** `take` gets a data URI, which is empty after a failed upload, and an example's number. */
export function createPicker(examples: string[], take: (image: string, example?: number) => void) {
  const problem = el("p.error", { role: "alert" });
  const upload = el("input", { type: "file", accept: "image/*", "aria-label": "Upload an image", onchange: uploaded });
  const buttons = examples.map((uri, n) =>
    el("button", { "aria-label": `Example ${n + 1}`, onclick: () => chosen(uri, n) }, el("img", { src: uri, alt: "" })),
  );

  function chosen(image: string, example?: number): void {
    problem.textContent = "";
    take(image, example);
  }

  function uploaded(): void {
    const file = upload.files?.[0];
    upload.value = ""; // Or choosing the same file again would be no change.
    if (!file) return;
    readUpload(file).then(chosen, (error) => {
      problem.textContent = messageOf(error);
      take("");
    });
  }

  return { examples: el("div.examples", {}, buttons), upload, problem };
}
