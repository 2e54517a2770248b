// Decisions on their way to the disk. One counts as made only once it is saved, and is tried until it is.
import { Refusal, messageOf } from "../api";
import type { Decision } from "../payloads";
import type { Actions } from "./tables";

const RETRY_MS = 2000;

export type Entry = [position: number, made: Decision | null];

/** They wait in the browser's storage too, so that a reload loses none. */
export function createOutbox(actions: Actions, onSettled: (entry: Entry, refusal: string | null) => void) {
  const key = `nbtrain-unsaved-${actions.id}`;
  const waiting: Entry[] = [];
  let isSending = false;

  /** A page in a sandbox has no storage, and then only a reload can lose one. */
  function stored(use: () => void): void {
    try {
      use();
    } catch (error) {
      console.debug(error);
    }
  }

  const store = () => stored(() => sessionStorage.setItem(key, JSON.stringify(waiting)));

  async function send(): Promise<void> {
    if (isSending) return;
    isSending = true;
    while (waiting.length) {
      const [position, made] = waiting[0];
      const failure = await actions.decide({ position, ...(made ?? { action: "undo" as const }) }).then(
        () => null,
        (error: unknown) => error,
      );
      if (failure && !(failure instanceof Refusal)) {
        await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
        continue;
      }
      waiting.shift();
      store();
      onSettled([position, made], failure ? messageOf(failure) : null);
    }
    isSending = false;
  }

  stored(() => waiting.push(...JSON.parse(sessionStorage.getItem(key) ?? "[]")));
  queueMicrotask(send);
  return {
    waiting,
    add(entry: Entry): void {
      waiting.push(entry);
      store();
      void send();
    },
  };
}
