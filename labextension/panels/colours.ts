// Colours that show on light and dark themes alike.

export const PALETTE = [
  "#2f7ed8",
  "#e8833a",
  "#2ca58d",
  "#d1495b",
  "#8e6bd1",
  "#b5a120",
  "#d667b4",
  "#3fb6dc",
  "#8c6d4f",
  "#7cb342",
];

/** Beyond the palette, hues step by the golden angle in two middle shades, so that none repeats. */
export function colour(n: number): string {
  return PALETTE[n] ?? `oklch(${n % 2 ? 0.68 : 0.56} 0.15 ${Math.round(n * 137.5) % 360})`;
}

export function shade(strength: number, base = PALETTE[0]): string {
  return `color-mix(in srgb, ${base} ${Math.round(100 * Math.min(Math.max(strength, 0), 1))}%, transparent)`;
}
