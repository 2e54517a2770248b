// The slider that replays a view through training. It follows the newest step until it is moved back.
import { el, figure } from "./dom.js";

export function createStepper(show) {
  const slider = el("input", { type: "range", min: 0, max: 0, "aria-label": "Training step", oninput: moved });
  const caption = el("output");
  const element = el("label.stepper", {}, "Step", slider, caption);
  let frames = [], held = null;

  function present() {
    const frame = frames[slider.value];
    const severalStages = frames.some((other) => other.stage !== frame.stage);
    caption.textContent = `${severalStages ? `${frame.stage} ` : ""}${figure(frame.step)}`;
    slider.setAttribute("aria-valuetext", caption.textContent);
    show(frame);
  }

  function moved() {
    held = Number(slider.value) === frames.length - 1 ? null : frames[slider.value];
    present();
  }

  function update(next) {
    frames = next;
    if (!frames.length) return;
    slider.max = frames.length - 1;
    slider.disabled = frames.length < 2;
    const index = held ? frames.findLastIndex((frame) => frame.stage === held.stage && frame.step <= held.step) : -1;
    slider.value = index < 0 ? frames.length - 1 : index;
    present();
  }

  return { element, update };
}
