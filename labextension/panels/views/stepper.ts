// The slider that replays a view through training.
import { el, fill } from "../dom";
import { figure } from "../format";
import { newId } from "../kernel";
import type { Frame } from "../payloads";

/** Where it opens: on the model that the user gets, or else on what the last stage kept, or else on the newest. */
export function usualPlace(frames: Frame[]): number {
  const yours = frames.findLastIndex((frame) => frame.is_yours);
  const kept = frames.findLastIndex((frame) => frame.kept === "finally" && frame.stage === frames.at(-1)?.stage);
  return [yours, kept, frames.length - 1].find((place) => place >= 0) ?? 0;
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
    const standing = frame.kept
      ? { finally: "this stage's best", "so far": "best so far" }[frame.kept]
      : kept && `step ${figure(kept.step)} is this stage's best`;
    const note = frame.is_yours ? "the model you get" : standing;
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
