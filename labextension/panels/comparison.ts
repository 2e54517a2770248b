// A comparison or a sweep as a widget.
import { Api } from "./api";
import { root } from "./dom";
import { createGroupView } from "./group-view";
import { Kernel, type Rendering } from "./kernel";
import type { GroupSections } from "./payloads";

function render({ model, el: host }: Rendering): () => void {
  const kernel = new Kernel<GroupSections & { versions: object; summary_id: string }>(model);
  const view = createGroupView(
    Api.ofPage(),
    kernel.get("header").runs.map((run) => run.id),
    kernel,
  );
  host.append(root(kernel.get("summary_id"), view.element));
  return () => [kernel, view].forEach((part) => part.dispose());
}

export default { render };
