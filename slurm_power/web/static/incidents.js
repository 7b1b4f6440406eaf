// The list of incidents, and one of them as a timeline.

import { h } from "./dom.js";
import { clock, day, duration, instant } from "./format.js";
import { badge, button, card, firstOf, icon, incidentLink, leftOut, note, prose, table } from "./parts.js";

const GOOD_NEWS = ["restart", "undrain", "probation", "release"];

const listsAllOpen = (overview) =>
  overview && !overview.health.is_stale && !overview.hidden.includes("nodes") && !overview.left_out.incidents;

function standing(item, overview) {
  const open = overview?.incidents.find(({ event }) => event === item.event);
  if (open?.is_kept_out) return badge("warning", "Kept out");
  if (open?.returns_at) return badge("info", "On probation");
  if (item.returned_at) return badge("ok", "Back in service");
  if (open) return open.drain === "withheld" ? badge("critical", "Not drained") : badge("warning", "Open");
  return badge("quiet", listsAllOpen(overview) ? "Closed" : "State unknown");
}

// The open ones first. One that was not drained may have no event yet.
function all({ incidents, overview }) {
  const byEvent = new Map(incidents.map((item) => [item.event, item]));
  const open = new Map(overview.incidents.map((item) => [item.event, byEvent.get(item.event) ?? { ...item, what: item.summary }]));
  return [...open.values(), ...incidents.filter((item) => !open.has(item.event))];
}

export function incidentList(data, view) {
  const { overview } = data;
  const [shown, more] = firstOf(view, "incidents", all(data), 6);
  const row = (item) => [
    incidentLink(item.event, `${item.node}, event ${item.event}`),
    item.what,
    `${duration(overview.time - item.since)} ago`,
    standing(item, overview),
  ];
  const body = shown.length ? table(["Incident", "Fault", "Began", "Now"], shown.map(row)) : note("None to show.");
  return card("incidents", "Incidents", { source: overview.health }, body, more || leftOut(overview, "incidents"));
}

function step(item, since, now) {
  const after = item.time - since;
  const tone = GOOD_NEWS.includes(item.kind) ? "ok" : item.severity;
  return h(
    "li",
    {},
    h("time", {}, h("b", {}, after < 100 ? `+${after.toFixed(1)}\u00a0s` : `+${duration(after)}`), " ", instant(item.time, now)),
    icon(tone),
    h("p", {}, h("span", { class: "kind" }, item.kind), " ", prose(item.summary)),
  );
}

function story(item, overview, view) {
  const open = overview?.incidents.find(({ event }) => event === item.event);
  const about = [
    `${day(item.since)} ${clock(item.since)}`,
    item.pci && `PCI ${item.pci}`,
    item.gpu_serial && `serial ${item.gpu_serial}`,
    item.restarted_s && `jobs ran again after ${duration(item.restarted_s)}`,
  ];
  const next = !item.returned_at && (open?.next ?? (!listsAllOpen(overview) && item.next));
  return [
    h(
      "header",
      {},
      h("h1", {}, `${item.node}: ${item.what} (event ${item.event})`),
      h("span", {}, standing(item, overview)),
      navigator.clipboard && button("copy", `?incident=${item.event}`, view.hasCopied ? "Copied" : "Copy link"),
    ),
    note(about.filter(Boolean).join(" · ")),
    h("div", {}, next && h("p", { class: "advice" }, h("b", {}, "Next"), " ", h("code", {}, next), " ", prose(item.advice ?? ""))),
    h("ol", { class: "timeline" }, item.steps.map((one) => step(one, item.since, item.since))),
    item.is_cut && note("Only its newest events are shown."),
    note("The kernel log's lines are not on this page. As root: ", h("code", {}, `slurm-power node ${item.node}`)),
  ];
}

export function incident(data, view, number, answer) {
  const open = data?.overview?.incidents.find(({ event }) => String(event) === number);
  const untold = open && { ...open, what: open.code, steps: [{ time: open.since, kind: "fault", severity: "warning", summary: open.summary }] };
  const item = answer?.data ?? (answer?.error && untold);
  const body = item
    ? [story(item, data?.overview, view), answer.data && answer.error && note(`Not up to date: ${answer.error}.`)]
    : [h("header", {}, h("h1", {}, "Incident")), h("p", {}, answer ? `Cannot show it: ${answer.error}.` : "Loading…")];
  return [h("p", {}, h("a", { href: "?" }, "← The whole cluster")), h("section", { id: "incident", class: "card" }, body)];
}
