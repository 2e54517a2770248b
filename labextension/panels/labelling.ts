// The panel of %label: one row with the model's guess, a key for each class, and the accuracy so far.
import { messageOf } from "./api";
import { el, fill, isPicture, root, setText } from "./dom";
import { figure } from "./format";
import { Kernel, type Rendering } from "./kernel";
import type { Labelling, Unlabelled } from "./payloads";
import { createChart } from "./views/chart";
import { type Keys, keyButtons, labelEditor, press } from "./views/deciding";

const POLL_MS = 2000;

function render({ model, el: host }: Rendering): () => void {
  const kernel = new Kernel<{ labelling: Labelling; summary_id: string }>(model);
  const [count, text, guess] = [el("p.hint"), el("p.output", { "aria-live": "polite" }), el("p.labels")];
  const photo = el("div");
  const [buttons, problem, score] = [el("div.row"), el("p.error", { role: "alert" }), el("p.hint")];
  const [editor, chart] = [labelEditor(() => element, typed), createChart()];
  const element: HTMLElement = el(
    "div.review.labelling",
    { tabindex: 0, "aria-label": "Label rows", onkeydown: (event) => press(keys(), event) },
    [count, photo, text, guess, buttons, editor.element, problem, score, chart.element],
  );
  const unsaved = new Set<number>();
  const trail: Unlabelled[] = [];
  // The row on show stays until it is decided, however the model reorders the rest.
  let current: Unlabelled | undefined;
  let drawn = "";

  function keys(): Keys {
    const classes = kernel.get("labelling").classes.slice(0, 9);
    return {
      ...Object.fromEntries(classes.map((name, place) => [place + 1, [name, () => decide("relabel", name)]])),
      Enter: ["As guessed", () => current?.guess && decide("relabel", current.guess), "Enter"],
      l: ["Another label", () => editor.open("Enter saves, and a new name adds a class. Escape goes back.")],
      s: ["Skip", () => decide("drop")],
      u: ["Undo", undo],
    };
  }

  function typed(name: string): void {
    if (name) decide("relabel", name);
  }

  function decide(action: "relabel" | "drop", label?: string): void {
    if (!current) return;
    trail.push(current);
    save(current, action, label);
    current = undefined;
    editor.close();
    draw();
  }

  function undo(): void {
    const last = trail.pop();
    if (last) save((current = last), "undo");
    draw();
  }

  function save(row: Unlabelled, action: string, label?: string): void {
    unsaved.add(row.position);
    problem.textContent = "";
    kernel
      .ask("decide", { body: { position: row.position, action, label } })
      .catch((error) => ([problem.textContent, current] = [messageOf(error), row]))
      .finally(() => {
        unsaved.delete(row.position);
        draw();
      });
  }

  function draw(): void {
    const now = kernel.get("labelling");
    const isOpen = (row: Unlabelled) => !trail.some(({ position }) => position === row.position);
    current ??= now.rows.find(isOpen);
    const waiting = unsaved.size > 1 ? ` ${unsaved.size} are not saved yet, since the kernel is busy.` : "";
    setText(count, `${figure(now.labelled)} of ${figure(now.total)} rows have a label.${waiting} ${now.status}`);
    setText(text, current?.text ?? (now.rows.length ? "Waiting for the kernel." : "No row is left to label."));
    fill(photo, isPicture(current?.image) && el("img.photo", { src: current.image, alt: "" }));
    fill(
      guess,
      current && el("span.hint", {}, `Row ${current.row}`),
      current?.guess && el("span", {}, el("span.hint", {}, "Guess "), el("b", {}, current.guess)),
    );
    editor.offer(now.classes);
    if (drawn === JSON.stringify([now.classes, now.score])) return;
    drawn = JSON.stringify([now.classes, now.score]);
    fill(
      buttons,
      keyButtons(keys(), () => element),
    );
    drawScore(now.score);
  }

  function drawScore(found: Labelling["score"]): void {
    chart.element.hidden = !found;
    if (!found) return setText(score, "The accuracy shows once five rows that were drawn at random have labels.");
    const [low, high] = found.interval.map(figure);
    setText(
      score,
      `Accuracy ${figure(found.accuracy)} (95% interval ${low} to ${high}) on the ${found.rows} rows that were drawn at random.`,
    );
    const series = [{ name: "accuracy", training: false, points: found.curve }];
    chart.update({ title: "accuracy", x: "labels", series });
  }

  kernel.watch("labelling", draw);
  kernel.onGone(() => setText(problem, "The kernel has gone. Your labels are saved, and the cell finds them again."));
  const timer = window.setInterval(() => element.matches(":focus-within") && kernel.send("poll", ""), POLL_MS);
  host.append(root(kernel.get("summary_id"), element));
  draw();
  return () => {
    clearInterval(timer);
    kernel.dispose();
  };
}

export default { render };
