"use strict";
// How each figure is named and shown. Text only ever enters the page as a text node.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1], ["ms", 0.001]];
const THREE_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

const count = (value) => value.toLocaleString("en");
const number = (value) => (value >= 100 ? count(Math.round(value)) : THREE_DIGITS.format(value));
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const unitOf = (seconds) => UNITS.find(([, size]) => seconds >= 2 * size) ?? UNITS.at(-1);

function duration(seconds) {
  const [unit, size] = UNITS.find(([, size]) => seconds >= (size > 1 ? 2 : 1) * size) ?? UNITS.at(-1);
  return seconds ? `${number(seconds / size)} ${unit}` : "0";
}

function memory(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 5);
  return `${number(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

// A simulation may count from zero, and then it has no dates.
function moment(seconds) {
  return seconds < 1e8 ? duration(seconds) : new Date(seconds * 1000).toLocaleString("sv");
}

// Title, how to show it, and whether more is better (1) or worse (-1).
const COLUMNS = {
  job: ["Job"], name: ["Name"], user: ["User"], state: ["State"], queue: ["Queue"],
  node: ["Node"], nodes: ["Nodes"],
  exit: ["Exit", String], cpu: ["CPU", String], cpus: ["CPUs", count], jobs: ["Jobs", count],
  failed: ["Failed", count, -1],
  submitted: ["Submitted", moment],
  wait: ["Wait", duration], run: ["Run time", duration], response: ["Response", duration],
  slowdown: ["Slowdown", number], bounded_slowdown: ["Bounded slowdown", number],
  mean_wait: ["Mean wait", duration, -1], max_wait: ["Longest wait", duration, -1],
  mean_run: ["Mean run time", duration, -1], mean_response: ["Mean response", duration, -1],
  mean_slowdown: ["Mean slowdown", number, -1],
  mean_bounded_slowdown: ["Bounded slowdown", number, -1],
  makespan: ["First to last", duration, -1], max_waiting: ["Longest queue", count, -1],
  utilisation: ["Utilisation", percent, 1], busy: ["Busy", percent, 1],
  reserved_seconds: ["CPU time reserved", duration], cpu_seconds: ["CPU time used", duration],
  held_seconds: ["Held for", duration],
  mem: ["Memory asked", memory], mem_peak: ["Peak memory", memory],
  cpu_use: ["CPUs used", percent], mem_use: ["Memory used", percent], time_use: ["Time used", percent],
};

function shown(key, value) {
  return value === null ? "–" : (COLUMNS[key][1] ?? String)(value);
}
