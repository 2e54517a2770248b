// What the server and the kernel send. nbtrain/widgets/view_model.py and playground.py make these.

export type Status = "queued" | "running" | "done" | "stopped" | "failed" | "deleted";

export const isActive = ({ status }: { status: Status }): boolean => status === "running" || status === "queued";

export interface Header {
  id: string;
  name: string;
  /** A Python expression for the run. */
  call: string;
  status: Status;
  phase: string | null;
  stages: { name: string; state: "done" | "current" | "waiting" }[];
  fraction: number;
  done: number | null;
  total: number | null;
  unit: string | null;
  epoch: number | null;
  rate: number | null;
  rate_unit: string | null;
  seconds_left: number | null;
  gpu_bytes: number | null;
  memory: number | null;
  choices: string;
  /** How a run with --on stands with its machine. */
  machine: string | null;
  cause: string;
  warnings: string[];
  verdicts: { text: string; good: boolean | null }[];
}

export type Point = [number, number];

export interface Series {
  name: string;
  training: boolean;
  points: Point[];
  /** In the model that is kept. */
  kept?: number | null;
  colour?: number;
}

export interface Chart {
  title: string;
  series: Series[];
  stage?: string;
  /** The step of the model that is kept. */
  best?: number | null;
  /** The name of the x axis, if that is not the step. */
  x?: string;
  overlaid?: boolean;
}

/** Text, and true for plain emphasis or a label to show. */
export type Piece = [string, string | boolean | null];
export type Cell = string | number | boolean | null | Piece[] | { image: string };

interface TableOf<Style, Row> {
  style: Style;
  title: string;
  columns: string[];
  rows: Row[];
  stage?: string;
}

export type Grid = TableOf<"plain" | "bars" | "gallery", Cell[]>;
export type Matrix = TableOf<"matrix", [string, ...number[]]> & { cells: string };
export type Lines = TableOf<"lines", [number, ...(number | null)[]]>;
export type Tradeoff = TableOf<
  "tradeoff",
  [name: string, bytes: number, score: number, low?: number, high?: number, speed?: number | null]
>;
export type Confusion = TableOf<"confusion", [truth: number, predicted: number, count: number, cell: number]> & {
  names: string[];
  cells: string;
};
export type Coverage = TableOf<"coverage", [threshold: number, answered: number, accuracy: number, rows: number]>;
export type Table = Grid | Matrix | Lines | Tradeoff | Confusion | Coverage;

export interface AttentionExample {
  title: string;
  queries: string[];
  keys: string[] | null;
  shape: [layers: number, heads: number, queries: number, keys: number];
  weights: string;
  image?: string;
  grid?: [number, number];
}

export interface Frame {
  stage: string;
  step: number;
  /** "so far" while the stage still trains. */
  kept: "so far" | "finally" | null;
  /** Whether this shows the model that `predict` uses. */
  is_yours?: boolean;
}

export interface MapPoints {
  texts: string[];
  values: number[];
  classes?: string[] | null;
  meaning?: string;
  rows?: number[];
  images?: string[] | null;
  related?: Record<string, number[][]>;
}

export type MapFrame = Frame & { points: string; xy?: number[]; values?: number[] | null };

export type Label = string | number | string[];

export interface Decision {
  action: "keep" | "relabel" | "drop";
  label: Label | null;
}

export interface Suspect {
  position: number;
  rank: number;
  row: string;
  score: number;
  texts: string[];
  image?: string | null;
  label: Label;
  suggestion: Label;
}

export interface Review {
  form: "class" | "set" | "number";
  classes: string[];
  total: number;
  /** How many of them can be reviewed here. */
  offered: number;
  /** It changes when the suspects do. */
  version: string;
  /** The first that are undecided. Others are asked for. */
  rows: Suspect[];
  /** By position, also on rows that are suspects no longer. */
  decisions: Record<number, Decision | undefined>;
}

export interface Unlabelled {
  position: number;
  row: string;
  text: string;
  image: string | null;
  guess: string | null;
}

export interface Labelling {
  classes: string[];
  labelled: number;
  total: number;
  /** The next few, so that a key never waits for the kernel. */
  rows: Unlabelled[];
  score: { accuracy: number; interval: [number, number]; rows: number; curve: Point[] } | null;
  status: string;
}

export interface Curves {
  charts: Chart[];
  tables: Table[];
}

export interface RunSections {
  header: Header;
  curves: Curves;
  results: { tables: Table[] };
  review: Review;
  samples: { frames: (Frame & { tables?: Table[] })[] };
  attention: { frames: (Frame & { examples?: AttentionExample[] })[] };
  embeddings: { frames: MapFrame[]; points: Record<string, MapPoints | undefined> };
  data: { notes: string[]; tables: Table[] };
  logs: string;
}

export interface GroupSections {
  header: { status: Status; runs: Pick<Header, "id" | "name" | "status" | "fraction" | "cause">[] };
  curves: Curves;
}

export type Selection = { stage?: string } & ({ rows: number[] } | { cells: string; cell: number });

/** A row of the sidebar. */
export interface ListedRun extends Pick<Header, "id" | "name" | "call" | "status" | "phase" | "fraction"> {
  engine: string;
  created: number;
  secondsLeft: number | null;
  memory: number | null;
  gpuMemory: number | null;
  spark: number[];
  result: string | null;
  cause: string | null;
  notebook: string | null;
  cell: string | null;
  sweep: string | null;
}

/** A saved notebook's stand-in for a panel. */
export interface Summary {
  html: string;
  text: string;
  /** A PNG in base64. */
  picture: string | null;
  /** False if some of its runs were deleted before the server saw them. */
  is_whole: boolean;
  /** It changes with the runs' names and statuses. */
  state: string;
}

export type Decoding = Record<string, number | boolean | undefined>;

export interface ControlsSetup {
  start?: { strategy?: string } & Record<string, number | string | undefined>;
  without?: string[];
}

export interface Setup {
  title: string;
  /** A Python expression for the run or the model. */
  call: string;
  /** The only variant that it asks, if it was opened for one. */
  variant?: string | null;
  error?: string;
  mode?: "generate" | "chat" | "predict" | "recommend" | "caption" | "translate";
  controls?: ControlsSetup;
  starter?: string;
  fields?: string[];
  values?: string[];
  choices?: string[][];
  hints?: string[];
  /** How many of the first fields are texts, where the others have `values`. */
  texts?: number;
  examples?: string[];
  prompt?: string;
  prompts?: string[] | null;
}

/** The models that a playground can ask now. It changes when an answer may have. */
export interface Models {
  variants: string[];
  status: Status;
}

export interface AnsweringModel {
  variant: string | null;
  step: number | null;
  live: boolean;
}

export interface Token {
  text: string;
  piece: string;
  p: number;
  top: [string, number][];
  tail: [number, number][];
}

export type Bar = [name: string, share: number, threshold?: number];

export interface Update {
  recommendation?: { events: number; history: string[]; items: [title: string, score: number][] };
  draft?: string;
  sequence?: number;
  token?: Token;
  again?: number;
  replies?: string[];
  alike?: number;
  attention?: AttentionExample | null;
  result?: { headline?: string; pieces?: Piece[]; ranking?: [string, number][]; bars?: Bar[][] };
  caption?: string;
  looks?: AttentionExample | null;
  cropped?: boolean;
  translation?: { text: string; name: string; bytes: number; seconds: number; marked: Piece[][] };
}

export interface Ending {
  error?: string;
  model?: AnsweringModel;
  /** Why the CPU answered, on a machine that has a GPU. */
  note?: string | null;
}
