// The slider that replays a view through training.
import { el, fill } from "../dom";
import { figure } from "../format";
import { newId } from "../kernel";
import type { Frame } from "../payloads";

/** Where it opens: on the model that the user gets once the last stage has ended, and until then on the newest. */
export function usualPlace(frames: Frame[]): number {
  const kept = frames.findLastIndex((frame) => frame.kept === "finally" && frame.stage === frames.at(-1)?.stage);
  return kept < 0 ? frames.length - 1 : kept;
}

export function createStepper<F extends Frame>(show: (frame: F) => void) {
  const ticks = el("datalist", { id: `nbt-steps-${newId()}` });
  const slider = el("input", {
    type: "range",
    min: 0,
    max: 0,
    list: ticks.id,
    "aria-label": "Training step",
    oninput: moved,
  });
  const caption = el("output");
  const element = el("label.stepper.steps", {}, "Step", slider, ticks, caption);
  let frames: F[] = [];
  let held: F | null = null;

  function present(): void {
    const frame = frames[slider.valueAsNumber];
    const stage = frames.some((other) => other.stage !== frame.stage) ? `${frame.stage} ` : "";
    const kept = frames.findLast((other) => other.kept && other.stage === frame.stage);
    const note = frame.kept
      ? frame.kept === "finally"
        ? "the model you get"
        : "best so far"
      : kept && `step ${figure(kept.step)} is kept`;
    fill(caption, stage + figure(frame.step), note && el("span.hint", {}, ` ${note}`));
    slider.ariaValueText = caption.title = caption.textContent;
    show(frame);
  }

  function moved(): void {
    held = slider.valueAsNumber === usualPlace(frames) ? null : frames[slider.valueAsNumber];
    present();
  }

  function update(next: F[]): void {
    frames = next;
    if (!frames.length) return;
    [slider.max, slider.disabled] = [String(frames.length - 1), frames.length < 2];
    fill(
      ticks,
      frames.map((frame, value) => frame.kept && el("option", { value })),
    );
    const place = frames.findLastIndex((frame) => held && frame.stage === held.stage && frame.step <= held.step);
    slider.valueAsNumber = place < 0 ? usualPlace(frames) : place;
    present();
  }

  return { element, update };
}
