// The top of a panel: status, progress, speed, Stop or Resume, and anything that must be read.
import { type Child, el, fill, setText } from "./dom";
import type { Health } from "./feed";
import { duration, figure, sizeText } from "./format";
import { type Header, isActive } from "./payloads";

function facts(header: Header): Child[] {
  const { phase, done, total, unit, epoch, rate } = header;
  return [
    phase && el("b", {}, phase),
    total ? `${figure(done)} of ${figure(total)} ${unit ?? "steps"}` : done && `${figure(done)} ${unit}`,
    header.status === "done" && total && (done ?? 0) < total && "ended early",
    epoch && `epoch ${epoch.toFixed(2)}`,
    header.seconds_left && `${duration(header.seconds_left)} left`,
    rate && `${rate < 10 ? rate.toFixed(1) : figure(Math.round(rate))} ${header.rate_unit ?? "rows"}/s`,
    header.memory && `${sizeText(header.memory)} RAM`,
    header.gpu_bytes && `${sizeText(header.gpu_bytes)} GPU`,
  ].filter(Boolean);
}

export function createHeader(act: (action: "stop" | "resume") => Promise<unknown>) {
  const [name, status, stages] = [el("b.title"), el("span.status", { role: "status" }), el("span.stages")];
  const button = el("button.action", {
    hidden: true,
    onclick: () => (header && isActive(header) ? act("stop") : resume()),
  });
  const bar = el("i");
  const progress = el("div.progress", { role: "progressbar", "aria-label": "Progress" }, bar);
  const [line, messages, notice] = [
    el("div.facts"),
    el("div"),
    el("p.message.warning", { hidden: true, role: "alert" }),
  ];
  const staleness = el("p.message.warning.staleness", { hidden: true, role: "alert" });
  const element = el(
    "header",
    {},
    el("div.row", {}, name, status, stages, el("span.grow"), button),
    progress,
    line,
    staleness,
    messages,
    notice,
  );
  let header: Header | null = null;
  let health: Health = "live";
  let [said, why, isStarting] = ["", "", false];

  /** A launch takes seconds, and the run's folder shows nothing of it until it is over. */
  function resume(): void {
    isStarting = true;
    draw();
    void act("resume").then(() => {
      isStarting = false;
      draw();
    });
  }

  function say(text: string | null): void {
    [notice.textContent, notice.hidden] = [text, !text];
  }

  function draw(): void {
    const isDeleted = health === "deleted" || header?.status === "deleted";
    const isLive = health === "live" && !isDeleted;
    element.dataset.status = isDeleted ? "deleted" : isLive ? header?.status : "not live";
    const isWaited = isStarting && header !== null && !isActive(header);
    setText(status, isWaited ? "starting" : (element.dataset.status ?? ""));
    const advice = header ? ` For a live panel, run ${header.call}.panel() after import nbtrain.` : "";
    setText(
      staleness,
      isDeleted
        ? "This run was deleted or moved, so what follows is only what was last seen of it."
        : isLive
          ? ""
          : why + advice,
    );
    staleness.hidden = isLive;
    if (!header) return;
    const active = isLive && isActive(header);
    setText(name, header.name);
    fill(
      stages,
      header.stages.length > 1 && header.stages.map((stage) => el(`span.stage-${stage.state}`, {}, stage.name)),
    );
    setText(button, active ? "Stop" : "Resume");
    [button.hidden, button.disabled] = [!isLive || header.status === "done", isWaited || header.phase === "Stopping"];
    bar.style.width = `${100 * header.fraction}%`;
    progress.classList.toggle("nbt-busy", active && !header.fraction);
    progress.ariaValueNow = String(Math.round(100 * header.fraction));
    fill(line, isLive && facts(header).map((fact) => el("span", {}, fact)));

    // Redrawing these on every tick would undo the user's text selection.
    const { choices, machine, verdicts, cause, warnings } = header;
    if (said === (said = JSON.stringify([choices, machine, verdicts, cause, warnings]))) return;
    fill(
      messages,
      choices && el("p.hint", {}, "Chose ", el("code", {}, choices)),
      machine && el("p.hint", {}, machine),
      cause && el("p.message.cause", { role: "alert" }, cause),
      verdicts.map(({ text, good }) =>
        el(`p.message.${good ? "verdict" : good === null ? "neutral" : "warning"}`, {}, text),
      ),
      warnings.map((text) => el("p.message.warning", {}, text)),
    );
  }

  function update(next: Header): void {
    if (header?.status !== next.status) say(null);
    header = next;
    draw();
  }

  function onHealth(next: Health, reason: string): void {
    [health, why] = [next, reason];
    draw();
  }

  return { element, update, say, onHealth };
}
