// Step through the rows whose label is in doubt, by keyboard. Each decision is saved as it is made.
import { messageOf } from "../api";
import { el, fill, isPicture } from "../dom";
import { figure, snippet } from "../format";
import type { Decision, Label, Review, Suspect } from "../payloads";
import { type Keys, keyButtons, labelEditor, matching, press } from "./deciding";
import type { Actions } from "./tables";

const DONE = { keep: "Kept", relabel: "Relabelled", drop: "Dropped" };

const labelText = (label: Label | null): string =>
  Array.isArray(label) ? label.join(", ") || "no label" : figure(label);

export function createReview(actions: Actions) {
  const [editor, problem] = [labelEditor(() => element, typed), el("p.error", { role: "alert" })];
  const [count, row, summary] = [el("p.hint"), el("div", { "aria-live": "polite" }), el("p.hint")];
  const code = el("pre.code");
  const keys: Keys = {
    k: ["Keep", () => decide("keep")],
    r: ["Relabel as suggested", () => decide("relabel", current().suggestion)],
    l: ["Another label", edit],
    d: ["Drop", () => decide("drop")],
    u: ["Undo", undo],
    ArrowLeft: ["Previous", () => move(-1), "←"],
    ArrowRight: ["Next", () => move(1), "→"],
  };
  const element: HTMLElement = el(
    "div.review",
    { tabindex: 0, "aria-label": "Review labels", onkeydown: (event) => press(keys, event) },
    count,
    row,
    el(
      "div.row",
      {},
      keyButtons(keys, () => element),
    ),
    editor.element,
    problem,
    summary,
    code,
  );
  // What was decided here, until the run's folder says the same.
  const unconfirmed = new Map<number, Decision | null>();
  const trail: [number, Decision | null][] = [];
  let data: Review;
  let draft: string[] | null = null;
  let [position, saving] = [-1, Promise.resolve()];

  const current = (): Suspect => data.rows.find((one) => one.position === position) ?? data.rows[0];
  const decisionOn = (one: Suspect) =>
    unconfirmed.has(one.position) ? (unconfirmed.get(one.position) ?? null) : one.decision;

  function draw(): void {
    const one = current();
    const made = decisionOn(one);
    const totals = { ...data.decided };
    for (const other of data.rows.filter(({ position: at }) => unconfirmed.has(at))) {
      if (other.decision) totals[other.decision.action]--;
      const now = decisionOn(other);
      if (now) totals[now.action]++;
    }
    const isFinished = data.rows.every(decisionOn);
    count.textContent = `Suspect ${figure(one.rank)} of ${figure(data.total)}: row ${one.row}, doubt ${figure(one.score)}`;
    fill(
      row,
      isPicture(one.image) && el("img.photo", { src: one.image, alt: "" }),
      one.texts.map((text) => el("p.output", {}, text)),
      el(
        "p.labels",
        {},
        el("span", {}, el("span.hint", {}, "Labelled "), el("b", {}, labelText(one.label))),
        el("span", {}, el("span.hint", {}, "Suggested "), el("b", {}, labelText(one.suggestion))),
        made && el("span.decided", {}, DONE[made.action], made.action === "relabel" && ` as ${labelText(made.label)}`),
      ),
    );
    const counts = Object.entries(DONE)
      .map(([action, word]) => `${figure(totals[action as Decision["action"]])} ${word.toLowerCase()}`)
      .join(", ");
    fill(
      summary,
      isFinished && "That was the last one here. ",
      `${counts}. This gives you your data with these decisions:`,
    );
    code.textContent = snippet(`${actions.call()}.corrected`);
  }

  function move(by: number): void {
    position = (data.rows[data.rows.indexOf(current()) + by] ?? current()).position;
    editor.close();
    draw();
  }

  function save(at: number, made: Decision | null): void {
    unconfirmed.set(at, made);
    problem.textContent = "";
    saving = saving
      .then(() => actions.decide({ position: at, ...(made ?? { action: "undo" as const }) }))
      .catch((error) => refused(messageOf(error), at));
  }

  function refused(message: string, at: number): void {
    if (!unconfirmed.delete(at)) return;
    problem.textContent = message;
    position = data.rows.some((one) => one.position === at) ? at : position;
    draw();
  }

  function decide(action: Decision["action"], label: Label | null = null): void {
    trail.push([position, decisionOn(current())]);
    save(position, { action, label });
    const after = data.rows.slice(data.rows.indexOf(current()));
    position = ([...after, ...data.rows].find((one) => !decisionOn(one)) ?? current()).position;
    editor.close();
    draw();
  }

  function undo(): void {
    // A decision from an earlier day is taken back by going to its row.
    const isEarlier = decisionOn(current()) && !trail.some(([at]) => at === position);
    const [at, before] = isEarlier ? [position, null] : (trail.pop() ?? [-1, null]);
    if (!data.rows.some((one) => one.position === at)) return;
    save((position = at), before);
    draw();
  }

  function edit(): void {
    const { label } = current();
    draft = Array.isArray(label) ? [...label] : null;
    showEditor();
  }

  function showEditor(): void {
    editor.open(
      draft
        ? `Enter adds or removes a label, and Enter alone saves: ${labelText(draft)}`
        : "Enter saves, and Escape goes back.",
    );
  }

  function typed(text: string): void {
    if (!text) return draft ? decide("relabel", draft) : undefined;
    if (data.form === "number")
      return Number.isFinite(Number(text))
        ? decide("relabel", Number(text))
        : void (problem.textContent = `${text} is not a number.`);
    const matches = matching(data.classes, text);
    problem.textContent =
      matches.length === 1
        ? ""
        : matches.length
          ? `${matches.length} labels match. Type more.`
          : `No label matches ${text}.`;
    if (matches.length !== 1) return;
    if (!draft) return decide("relabel", matches[0]);
    draft = draft.includes(matches[0]) ? draft.filter((name) => name !== matches[0]) : [...draft, matches[0]];
    showEditor();
  }

  function update(next: Review): void {
    editor.offer(next.classes);
    data = next;
    for (const one of data.rows) {
      if (JSON.stringify(one.decision) === JSON.stringify(unconfirmed.get(one.position)))
        unconfirmed.delete(one.position);
    }
    if (!data.rows.some((one) => one.position === position))
      position = (data.rows.find((one) => !decisionOn(one)) ?? data.rows[0]).position;
    draw();
  }

  return { element, update, focus: () => element.focus({ preventScroll: true }) };
}
