// Step through the rows whose label is in doubt, by keyboard. Each decision is saved as it is made.
import { messageOf } from "../api";
import { el, fill } from "../dom";
import { figure, snippet } from "../format";
import { newId } from "../kernel";
import type { Decision, Label, Review, Suspect } from "../payloads";
import type { Actions } from "./tables";

const DONE = { keep: "Kept", relabel: "Relabelled", drop: "Dropped" };

const labelText = (label: Label | null): string =>
  Array.isArray(label) ? label.join(", ") || "no label" : figure(label);

export function createReview(actions: Actions) {
  const options = el("datalist", { id: `nbt-labels-${newId()}` });
  const entry = el("input", { type: "text", list: options.id, "aria-label": "New label", onkeydown: typed });
  const [entryHint, problem] = [el("span.hint"), el("p.error", { role: "alert" })];
  const editor = el("div.row", { hidden: true }, entry, options, entryHint);
  const [count, row, summary] = [el("p.hint"), el("div", { "aria-live": "polite" }), el("p.hint")];
  const code = el("pre.code");
  const keys: Record<string, [name: string, act: () => void, shown?: string]> = {
    k: ["Keep", () => decide("keep")],
    r: ["Relabel as suggested", () => decide("relabel", current().suggestion)],
    l: ["Another label", edit],
    d: ["Drop", () => decide("drop")],
    u: ["Undo", undo],
    ArrowLeft: ["Previous", () => move(-1), "←"],
    ArrowRight: ["Next", () => move(1), "→"],
  };
  const button = ([key, [name, act, shown]]: [string, (typeof keys)[string]]) =>
    el(
      "button",
      {
        tabindex: -1,
        onclick() {
          element.focus();
          act();
        },
      },
      el("kbd", {}, shown ?? key.toUpperCase()),
      name,
    );
  const element: HTMLElement = el(
    "div.review",
    { tabindex: 0, "aria-label": "Review labels", onkeydown: pressed },
    count,
    row,
    el("div.row", {}, Object.entries(keys).map(button)),
    editor,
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
    closeEditor();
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
    closeEditor();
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
    [editor.hidden, entry.value] = [false, ""];
    showDraft();
    entry.focus();
  }

  function showDraft(): void {
    entryHint.textContent = draft
      ? `Enter adds or removes a label, and Enter alone saves: ${labelText(draft)}`
      : "Enter saves, and Escape goes back.";
  }

  function closeEditor(): void {
    if (!editor.hidden) element.focus();
    editor.hidden = true;
  }

  function typed(event: KeyboardEvent): void {
    event.stopPropagation();
    if (event.key === "Escape") return closeEditor();
    if (event.key !== "Enter" || event.isComposing) return;
    const text = entry.value.trim();
    if (!text) return draft ? decide("relabel", draft) : undefined;
    if (data.form === "number")
      return Number.isFinite(Number(text))
        ? decide("relabel", Number(text))
        : void (problem.textContent = `${text} is not a number.`);
    const matches = data.classes.includes(text)
      ? [text]
      : data.classes.filter((name) => name.toLowerCase().includes(text.toLowerCase()));
    problem.textContent =
      matches.length === 1
        ? ""
        : matches.length
          ? `${matches.length} labels match. Type more.`
          : `No label matches ${text}.`;
    if (matches.length !== 1) return;
    if (!draft) return decide("relabel", matches[0]);
    draft = draft.includes(matches[0]) ? draft.filter((name) => name !== matches[0]) : [...draft, matches[0]];
    entry.value = "";
    showDraft();
  }

  function pressed(event: KeyboardEvent): void {
    const act = (keys[event.key] ?? keys[event.key.toLowerCase()])?.[1];
    // A key that is held down must not decide a dozen rows unseen.
    if (!act || event.ctrlKey || event.metaKey || event.altKey || (event.repeat && event.key.length === 1)) return;
    event.preventDefault();
    event.stopPropagation();
    act();
  }

  function update(next: Review): void {
    if (String(next.classes) !== String(data?.classes))
      fill(
        options,
        next.classes.map((value) => el("option", { value })),
      );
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
