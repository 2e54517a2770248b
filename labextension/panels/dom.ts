// Building blocks. Strings only ever become text nodes, so users' text stays text.

/** As in nbtrain/widgets/summary.py. */
export const PICTURE_WIDTH = 691;
const SVG_TAGS = ["svg", "g", "path", "line", "circle", "rect", "text"] as const;

type Tag<Selector> = Selector extends `${infer Name}.${string}` ? Name : Selector;
type ElementOf<Selector> =
  Tag<Selector> extends (typeof SVG_TAGS)[number]
    ? SVGElement
    : Tag<Selector> extends keyof HTMLElementTagNameMap
      ? HTMLElementTagNameMap[Tag<Selector>]
      : HTMLElement;
type Handlers = { [Type in keyof HTMLElementEventMap as `on${Type}`]?: (event: HTMLElementEventMap[Type]) => unknown };
export type Attributes = Handlers & { style?: Partial<CSSStyleDeclaration> } & Record<string, unknown>;
export type Child = Node | string | number | false | null | undefined | Child[];

/** el("div.a.b", { title: "x", onclick() {} }, "text", child). Each class gets the prefix nbt-. */
export function el<Selector extends string>(
  selector: Selector,
  attributes: Attributes = {},
  ...children: Child[]
): ElementOf<Selector> {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.some((name) => name === tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes.map((name) => `nbt-${name}`));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value as EventListener);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== null && value !== undefined && value !== false) node.setAttribute(name, String(value));
  }
  fill(node, ...children);
  return node as ElementOf<Selector>;
}

function nodesOf(child: Child): (Node | string)[] {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  return typeof child === "number" ? [String(child)] : child ? [child] : [];
}

export function fill(node: Element, ...children: Child[]): void {
  node.replaceChildren(...nodesOf(children));
}

/** Leaves the same text alone, since replacing it would undo the user's selection. */
export function setText(node: Element, text: string): void {
  if (node.textContent !== text) node.textContent = text;
}

export function isPicture(uri: string | null | undefined): uri is string {
  return uri?.startsWith("data:image/") ?? false;
}

export function choice(label: string, onChange: () => void) {
  let isChosen = false;
  const select = el("select", { "aria-label": label, oninput: () => (isChosen = true), onchange: onChange });
  const element = el("label.field", {}, label, select);
  let offered: string[] | null = null;
  return {
    element,
    get index(): number {
      return Math.max(select.selectedIndex, 0);
    },
    set index(index: number) {
      [select.selectedIndex, isChosen] = [index, true];
    },
    get value(): string | undefined {
      return offered?.[this.index];
    },
    /** What was chosen stays chosen, by its name or else by its place. Until then, the first is. */
    offer(names: string[]): void {
      if (JSON.stringify(offered) === JSON.stringify(names)) return;
      const named = isChosen ? names.indexOf(this.value ?? "") : 0;
      const index = named < 0 ? Math.min(this.index, names.length - 1) : named;
      fill(
        select,
        (offered = names).map((name) => el("option", {}, name)),
      );
      select.selectedIndex = index;
      element.hidden = names.length < 2;
    },
  };
}

export type Tooltip = ReturnType<typeof tooltip>;

/** A tip that floats inside `host`, which must be positioned. */
export function tooltip(host: HTMLElement) {
  const tip = el("div.tip", { hidden: true, role: "tooltip" });
  host.append(tip);
  return {
    show(clientX: number, clientY: number, ...content: Child[]): void {
      fill(tip, content);
      tip.hidden = false;
      const box = host.getBoundingClientRect();
      const [x, y] = [clientX - box.left, clientY - box.top];
      const left = x + 14 + tip.offsetWidth > box.width ? x - 14 - tip.offsetWidth : x + 14;
      const top = y + 14 + tip.offsetHeight > box.height ? y - 10 - tip.offsetHeight : y + 14;
      Object.assign(tip.style, { left: `${Math.max(left, 0)}px`, top: `${top}px` });
    },
    hide(): void {
      tip.hidden = true;
    },
  };
}

/** Makes a row of tokens or thumbnails one stop for Tab. The arrows move among those with a tabindex of -1. */
export function roving<Node extends HTMLElement>(node: Node): Node {
  node.tabIndex = 0;
  node.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    const stops = [...node.querySelectorAll<HTMLElement>('[tabindex="-1"]')];
    stops[Math.max(stops.indexOf(event.target as HTMLElement) + move, 0)]?.focus();
  });
  return node;
}

/** To a notebook, D twice deletes a cell and the arrows leave it. Only saving is let through. */
function keepFromNotebook(event: KeyboardEvent): void {
  if (!((event.ctrlKey || event.metaKey) && event.key.toLowerCase() === "s")) event.stopPropagation();
}

/** The root of a live view. While it is on the page, it hides the saved summary that follows it. */
export function root(summaryId: string | null, ...children: Child[]): HTMLElement {
  const summary = `.${CSS.escape(summaryId || "nbtrain-none")}`;
  // Without our extension a picture has no class, and is known by its place and its width.
  const picture = `:has(${summary}) + :not(:has(.nbtrain-summary)) img[width="${PICTURE_WIDTH}"]`;
  const hide = el("style", {}, `${summary}, .jp-OutputArea-child:has(${summary}), ${picture} { display: none; }`);
  const node = el("div", { onkeydown: keepFromNotebook }, hide, children);
  node.classList.add("nbt");
  return node;
}
