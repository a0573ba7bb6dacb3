// Puts the page together: a column for each run, and one view of time for all.

const PALETTE = [
  "#3b74d9", "#e07b1a", "#199a6c", "#d1495b", "#8659d0", "#12939f", "#b48a0c", "#cc54a3",
  "#6a9a23", "#96603c",
];
const OTHERS = "#a9b4c4";

const part = (id) => document.getElementById(id);
const runs = JSON.parse(part("data").textContent);
const longest = Math.max(...runs.map((run) => run.length), 0.001);
const charts = [], legends = [];

const view = {
  runs,
  zoom(from = 0, to = longest) {
    Object.assign(view, { from, to: Math.max(to, from + 0.001) });
    part("whole").disabled = view.to - view.from >= longest;
    draw();
  },
};

// Those with the most CPU time reserved get colours, the same in both runs.
function chooseColours(key) {
  const weights = new Map();
  for (const { tables: { job } } of runs) {
    job[key].forEach((it, row) => weights.set(it, (weights.get(it) ?? 0) + job.cpus[row] * job.run[row]));
  }
  const ranked = [...weights.keys()];
  if (key !== "job") ranked.sort((a, b) => weights.get(b) - weights.get(a));
  const coloured = key === "job" ? ranked : ranked.slice(0, PALETTE.length);
  const colours = new Map(coloured.map((it, rank) => [it, PALETTE[rank % PALETTE.length]]));
  view.colours = (run) => run.tables.job[key].map((it) => colours.get(it) ?? OTHERS);
  const entries = [...colours, ...(ranked.length > coloured.length ? [["others", OTHERS]] : [])];
  for (const legend of legends) legend.replaceChildren(...(key === "job" ? [] : swatches(entries)));
}

function swatches(entries) {
  return entries.map(([name, colour]) =>
    element("span", {}, element("i", { style: `background: ${colour}` }), name || "none"));
}

function draw() {
  view.rows = part("rows").value;
  for (const chart of charts) chart.draw();
}

function addColumns(id, contents, isTitled = true) {
  const title = (run) => (runs.length > 1 && isTitled ? element("h3", {}, run.title) : "");
  const columns = runs.map((run) => element("div", {}, title(run), ...contents(run)));
  part(id).append(element("div", { className: "runs" }, ...columns));
}

function addChart(Kind, title, fillLegend) {
  addColumns("time", (run) => {
    const legend = element("span", { className: "legend" });
    fillLegend(legend, run);
    charts.push(new Kind(run, view));
    const whose = runs.length > 1 ? ` of ${run.title}` : "";
    return [element("h3", {}, title + whose, legend), charts.at(-1).element];
  }, false);
}

function addTables(name, pageRows) {
  const tables = new Map(runs.map((run) => [run, new Table(run.tables[name], pageRows)]));
  addColumns(name, (run) => [tables.get(run).element]);
  return [...tables.values()];
}

addColumns("summary", (run) => summary(run, runs[0]));
addChart(Timeline, "Timeline", (legend) => legends.push(legend));
addChart(Utilisation, "Utilisation", (legend, run) => {
  const entries = [["reserved", "var(--reserved)"], ["busy", "var(--used)"]];
  legend.append(...swatches(entries.slice(0, run.series.in_use.length ? 2 : 1)));
});
addChart(QueueLength, "Queue length", () => {});
for (const name of ["user", "node", "cpu"]) addTables(name, 10);
const jobTables = addTables("job", 20);

const kindsOfRow = new Set(runs.flatMap((run) => Object.keys(run.timelines)));
const varies = (key) => runs.some(({ tables: { job } }) => job[key].some((it) => it !== job[key][0]));
part("rows").append(...[...kindsOfRow].map((name) => element("option", {}, name)));
part("rows").parentElement.hidden = kindsOfRow.size < 2;
part("rows").onchange = draw;
part("colour").value = ["user", "name"].find(varies) ?? "job";
part("colour").onchange = () => {
  chooseColours(part("colour").value);
  draw();
};
part("whole").onclick = () => view.zoom();
part("search").oninput = () => jobTables.forEach((table) => table.find(part("search").value));
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
chooseColours(part("colour").value);
view.zoom();
