// The summary, and tables that sort, and that put one page of rows in the document at a time.

const SUMMARY = [
  "jobs", "makespan", "utilisation", "busy", "mean_wait", "max_wait", "max_waiting",
  "mean_run", "mean_response", "mean_slowdown", "mean_bounded_slowdown", "failed",
];
const byName = new Intl.Collator("en", { numeric: true }).compare;

function summary(run, first) {
  const figures = SUMMARY.filter((key) => run.tables.run[key][0] !== null).map((key) => {
    const value = run.tables.run[key][0];
    return element(
      "div", { className: "figure" },
      element("span", {}, COLUMNS[key][0]),
      element("b", {}, shown(key, value)),
      change(key, first.tables.run[key][0], value),
    );
  });
  const notes = [`from ${moment(run.begin)}`].slice(run.begin < 1e8).concat(run.notes);
  return [
    element("div", { className: "figures" }, ...figures),
    element("p", { className: "note" }, notes.join(" · ")),
  ];
}

function change(key, before, after) {
  const growth = before ? Math.round(100 * (after / before - 1)) : 0;
  const className = ["worse", "", "better"][Math.sign(growth) * (COLUMNS[key][2] ?? 0) + 1];
  const text = `${growth > 0 ? "+" : "−"}${count(Math.abs(growth))}%`;
  return growth ? element("small", { className }, text) : "";
}

class Table {
  constructor(columns, pageRows) {
    this.columns = columns;
    this.pageRows = pageRows;
    this.keys = Object.keys(columns).filter((key) => columns[key].some((it) => it || it === 0));
    this.all = Array.from(Object.values(columns)[0] ?? [], (_, row) => row);
    this.element = element("div");
    this.find("");
  }

  find(words) {
    const texts = this.keys.filter((key) => !COLUMNS[key][1]).map((key) => this.columns[key]);
    const wanted = words.toLowerCase().split(/\s+/).filter(Boolean);
    const has = (row, word) => texts.some((column) => column[row].toLowerCase().includes(word));
    this.words = words;
    this.rows = this.all.filter((row) => wanted.every((word) => has(row, word)));
    this.show(0);
  }

  sort(key) {
    const isText = !COLUMNS[key][1], column = this.columns[key];
    const compare = isText ? byName : (a, b) => (a ?? -1) - (b ?? -1);
    this.direction = this.sorted === key ? -this.direction : isText ? 1 : -1;
    this.sorted = key;
    this.all.sort((a, b) => this.direction * compare(column[a], column[b]));
    this.find(this.words);
  }

  show(first) {
    const head = element("tr", {}, ...this.keys.map((key) => this.heading(key)));
    const rows = this.rows.slice(first, first + this.pageRows);
    const body = rows.map((row) => element("tr", {}, ...this.keys.map((it) => this.cell(it, row))));
    const turn = (text, to) => element(
      "button", { disabled: to < 0 || to >= this.rows.length, onclick: () => this.show(to) }, text,
    );
    const place = rows.length ? `${count(first + 1)} to ${count(first + rows.length)}` : "none";
    const pager = element(
      "div", { className: "pager" }, `${place} of ${count(this.rows.length || this.all.length)}`,
      turn("Previous", first - this.pageRows), turn("Next", first + this.pageRows),
    );
    this.element.replaceChildren(
      element("div", { className: "scroll" }, element("table", {}, head, ...body)),
      rows.length && rows.length === this.all.length ? "" : pager,
    );
  }

  heading(key) {
    const button = element("button", { onclick: () => this.sort(key) }, COLUMNS[key][0]);
    const ariaSort = key !== this.sorted ? null : this.direction > 0 ? "ascending" : "descending";
    return element("th", { className: COLUMNS[key][1] ? "" : "text", ariaSort }, button);
  }

  cell(key, row) {
    const value = this.columns[key][row], format = COLUMNS[key][1];
    const made = element("td", format ? {} : { className: "text", title: value }, shown(key, value));
    if (format === percent && value !== null) {
      made.className = "bar";
      made.style.setProperty("--part", percent(value));
    }
    return made;
  }
}
