// What Review and %label share: keys that are buttons too, and a box in which a label is typed.
import { el, fill } from "../dom";
import { newId } from "../kernel";

export type Keys = Record<string, [name: string, act: () => void, shown?: string]>;

export function keyButtons(keys: Keys, host: () => HTMLElement): HTMLElement[] {
  return Object.entries(keys).map(([key, [name, act, shown]]) =>
    el(
      "button",
      {
        tabindex: -1,
        onclick() {
          host().focus();
          act();
        },
      },
      el("kbd", {}, shown ?? key.toUpperCase()),
      name,
    ),
  );
}

export function press(keys: Keys, event: KeyboardEvent): void {
  const act = (keys[event.key] ?? keys[event.key.toLowerCase()])?.[1];
  if (!act || event.target instanceof HTMLInputElement || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  // A key that is held down must not decide a dozen rows unseen.
  if (!event.repeat || event.key.startsWith("Arrow")) act();
}

/** The class of that name, or else all whose names contain the text. */
export const matching = (classes: string[], text: string): string[] =>
  classes.includes(text) ? [text] : classes.filter((name) => name.toLowerCase().includes(text.toLowerCase()));

export function labelEditor(host: () => HTMLElement, entered: (text: string) => void) {
  const options = el("datalist", { id: `nbt-labels-${newId()}` });
  const entry = el("input", { type: "text", list: options.id, "aria-label": "New label", onkeydown: typed });
  const hint = el("span.hint");
  const element = el("div.row", { hidden: true }, entry, options, hint);
  let offered = "";

  function typed(event: KeyboardEvent): void {
    if (event.key === "Escape") close();
    else if (event.key === "Enter" && !event.isComposing) entered(entry.value.trim());
  }

  function close(): void {
    if (!element.hidden) host().focus();
    element.hidden = true;
  }

  return {
    element,
    close,
    open(text: string): void {
      [element.hidden, entry.value, hint.textContent] = [false, "", text];
      entry.focus();
    },
    offer(classes: string[]): void {
      if (offered === JSON.stringify(classes)) return;
      offered = JSON.stringify(classes);
      fill(
        options,
        classes.map((value) => el("option", { value })),
      );
    },
  };
}
