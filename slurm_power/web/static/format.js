// Formats numbers and times.

const NUMBERS = new Intl.NumberFormat("en-US");
const two = (value) => String(value).padStart(2, "0");

export const number = (value) => NUMBERS.format(value);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => (share === null ? "?" : `${Math.round(100 * share)}%`);

export function watts(value) {
  if (value === null) return "unknown";
  const [unit, size] = value >= 1e6 ? ["MW", 1e6] : value >= 1e3 ? ["kW", 1e3] : ["W", 1];
  return `${Number((value / size).toPrecision(3))}\u00a0${unit}`;
}

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 100) return `${whole}\u00a0s`;
  if (whole < 6000) return `${Math.round(whole / 60)}\u00a0min`;
  return whole < 172800 ? `${Math.round(whole / 3600)}\u00a0h` : `${Math.round(whole / 86400)}\u00a0days`;
}

export function clock(time, hasSeconds = true) {
  const at = new Date(1000 * time);
  return `${two(at.getHours())}:${two(at.getMinutes())}${hasSeconds ? `:${two(at.getSeconds())}` : ""}`;
}

export function day(time) {
  const at = new Date(1000 * time);
  return `${at.getFullYear()}-${two(at.getMonth() + 1)}-${two(at.getDate())}`;
}

export const instant = (time, now) => (day(time) === day(now) ? clock(time) : `${day(time)} ${clock(time)}`);
