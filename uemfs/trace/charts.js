// Charts on one time axis, drawn on canvases so that their cost hardly depends on the jobs.

const LEFT = 78, RIGHT = 10, TOP = 6, AXIS = 20;
const BLOCK = 5; // numbers: job, begin, end, first lane, lanes
const TICKS_S = [
  ...[0.001, 0.01, 0.1, 1].flatMap((size) => [size, 2 * size, 5 * size]), 10, 20, 30,
  ...[1, 2, 5, 10, 20, 30].map((it) => it * 60), ...[1, 2, 3, 6, 12].map((it) => it * 3600),
  ...[1, 10, 100, 1e3, 1e4, 1e5].flatMap((size) => [size, 2 * size, 5 * size].map((it) => it * 86400)),
];

const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

class Chart {
  // `view` has the times that show, `from` and `to`, and `zoom(from, to)`.
  constructor(run, view) {
    Object.assign(this, { run, view, canvas: element("canvas"), dragged: null });
    const brush = element("div", { className: "brush", hidden: true });
    const tip = document.getElementById("tip");
    const xOf = ({ offsetX }) => Math.min(Math.max(offsetX, LEFT), LEFT + this.width);
    this.element = element("div", { className: "chart" }, this.canvas, brush);
    Object.assign(this.canvas, {
      onpointerdown: (event) => {
        this.dragged = xOf(event);
        this.canvas.setPointerCapture(event.pointerId);
      },
      onpointermove: (event) => {
        const x = xOf(event);
        brush.hidden = this.dragged === null;
        brush.style.left = `${Math.min(x, this.dragged)}px`;
        brush.style.width = `${Math.abs(x - this.dragged)}px`;
        tip.textContent = brush.hidden && x === event.offsetX ? this.tell(x, event.offsetY) : "";
        tip.hidden = !tip.textContent;
        tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24)}px`;
        tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 8)}px`;
      },
      onpointerup: (event) => {
        const ends = [this.dragged ?? xOf(event), xOf(event)].sort((a, b) => a - b);
        [this.dragged, brush.hidden] = [null, true];
        if (ends[1] - ends[0] > 3) view.zoom(...ends.map((x) => this.timeAt(x)));
      },
      onpointerleave: () => ([this.dragged, brush.hidden, tip.hidden] = [null, true, true]),
      ondblclick: () => view.zoom(),
    });
  }

  xAt(time) {
    return LEFT + ((time - this.view.from) / (this.view.to - this.view.from)) * this.width;
  }

  timeAt(x) {
    return this.view.from + ((x - LEFT) / this.width) * (this.view.to - this.view.from);
  }

  begin(height) {
    const whole = this.element.clientWidth, scale = devicePixelRatio;
    Object.assign(this, { width: Math.max(whole - LEFT - RIGHT, 1), height });
    Object.assign(this.canvas, { width: whole * scale, height: (TOP + height + AXIS) * scale });
    const pen = this.canvas.getContext("2d");
    pen.scale(scale, scale);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    this.drawAxis(pen);
    pen.textAlign = "right";
    return pen;
  }

  drawAxis(pen) {
    const { from, to } = this.view, [unit, size] = unitOf(to);
    const step = TICKS_S.find((it) => it >= ((to - from) * 80) / this.width) ?? TICKS_S.at(-1);
    const [own, ownSize] = UNITS.find(([, it]) => step >= it) ?? UNITS.at(-1);
    pen.textAlign = "center";
    for (let tick = Math.ceil(from / step); tick * step <= to; tick++) {
      const time = tick * step, x = Math.round(this.xAt(time));
      const isRound = time / ownSize < 1e4;
      const value = isRound ? Math.round(time / ownSize) : +(time / size).toPrecision(7);
      pen.fillStyle = themed("line");
      pen.fillRect(x, TOP, 1, this.height + 4);
      pen.fillStyle = themed("soft");
      const label = time ? `${value} ${isRound ? own : unit}` : "0";
      const room = LEFT + this.width + RIGHT - pen.measureText(label).width / 2;
      pen.fillText(label, Math.min(x, room), TOP + this.height + 12);
    }
  }
}

// A band for each node or CPU, in which a job is as tall as it has CPUs.
class Timeline extends Chart {
  draw() {
    const { view } = this, bands = this.run.timelines[view.rows] ?? this.run.timelines.node;
    const lanes = bands.reduce((sum, band) => sum + band.lanes, 0) || 1;
    const gap = bands.length > 40 ? 0 : 4, lane = Math.min(22, 330 / lanes);
    const pen = this.begin(lanes * lane + gap * Math.max(bands.length - 1, 0));
    const colours = view.colours(this.run), [soft, ground] = ["soft", "band"].map(themed);
    let top = TOP, labelled = -Infinity;
    this.boxes = [];
    for (const { label, lanes, blocks } of bands) {
      const middle = top + (lanes * lane) / 2;
      pen.fillStyle = ground;
      pen.fillRect(LEFT, top, this.width, lanes * lane);
      if (middle - labelled >= 12) {
        pen.fillStyle = soft;
        pen.fillText(label.length > 13 ? `…${label.slice(-12)}` : label, LEFT - 6, middle, LEFT - 8);
        labelled = middle;
      }
      for (let at = 0; at < blocks.length; at += BLOCK) {
        if (blocks[at + 2] < view.from || blocks[at + 1] > view.to) continue;
        const x = Math.max(this.xAt(blocks[at + 1]), LEFT);
        const width = Math.min(this.xAt(blocks[at + 2]), LEFT + this.width) - x;
        const y = top + blocks[at + 3] * lane;
        this.boxes.push({ job: blocks[at], x, y, width, height: blocks[at + 4] * lane, label });
      }
      top += lanes * lane + gap;
    }
    const least = this.boxes.length < 2000 ? 1.5 : 0.1; // among many, true widths give true shades
    for (const { job, x, y, width, height } of this.boxes) {
      pen.fillStyle = colours[job];
      const edge = width > 5; // a pixel of the ground, between neighbours
      pen.fillRect(x, y, Math.max(width - edge, least), height - (edge && height > 5));
    }
    this.drawNames(pen);
  }

  drawNames(pen) {
    const jobs = this.run.tables.job;
    Object.assign(pen, { fillStyle: "#fff", textAlign: "left" });
    for (const { job, x, y, width, height } of this.boxes) {
      if (width < 30 || height < 13) continue;
      const names = [`${jobs.job[job]} ${jobs.name[job]}`, jobs.name[job], jobs.job[job]];
      const name = names.find((it) => it && pen.measureText(it).width < width - 8);
      if (name) pen.fillText(name, x + 4, y + height / 2);
    }
  }

  tell(x, y) {
    const within = (slack) => this.boxes.findLast(
      (it) => y >= it.y && y < it.y + it.height && x >= it.x - slack && x <= it.x + it.width + slack,
    );
    const box = within(0) ?? within(3);
    if (!box) return "";
    const of = (key) => shown(key, this.run.tables.job[key][box.job]);
    return [
      `${of("job")} ${of("name")}`,
      `${of("state")}, user ${of("user") || "unknown"}, CPUs ${of("cpus")}, here on ${box.label}`,
      `submitted ${of("submitted")}`,
      `wait ${of("wait")}, run time ${of("run")}, slowdown ${of("slowdown")}`,
    ].join("\n");
  }
}

// The mean and the most of a step function (time, level, time, level...) in each column of pixels.
function resampled(steps, { from, to }, columns) {
  const mean = new Float64Array(columns), most = new Float64Array(columns);
  const place = (time) => Math.min(Math.max(((time - from) / (to - from)) * columns, 0), columns);
  for (let at = 0; at + 2 < steps.length; at += 2) {
    const begin = place(steps[at]), end = place(steps[at + 2]), level = steps[at + 1];
    for (let column = Math.floor(begin); begin < end && column < end; column++) {
      mean[column] += level * (Math.min(end, column + 1) - Math.max(begin, column));
      most[column] = Math.max(most[column], level);
    }
  }
  return { mean, most };
}

class Areas extends Chart {
  sample(name) {
    return resampled(this.run.series[name], this.view, Math.ceil(this.width));
  }

  drawScale(pen, top, format) {
    for (const part of [0, 0.5, 1]) {
      const y = Math.round(TOP + this.height * (1 - part));
      pen.fillStyle = themed("line");
      pen.fillRect(LEFT, y, this.width, 1);
      pen.fillStyle = themed("soft");
      pen.fillText(format(top * part), LEFT - 6, y);
    }
  }

  fill(pen, levels, top, colour, opacity) {
    Object.assign(pen, { fillStyle: themed(colour), globalAlpha: opacity });
    levels.forEach((level, column) => {
      const height = Math.min(level / top, 1) * this.height;
      pen.fillRect(LEFT + column, TOP + this.height - height, 1, height);
    });
  }

  tell(x) {
    const column = Math.min(Math.floor(x - LEFT), Math.ceil(this.width) - 1);
    return `${moment(this.run.begin + this.timeAt(x))}\n${this.levelsIn(column)}`;
  }
}

class Utilisation extends Areas {
  draw() {
    const pen = this.begin(84);
    const [offered, reserved, used] = ["offered", "reserved", "in_use"].map((it) => this.sample(it).mean);
    const share = (levels) => levels.map((it, column) => it && it / (offered[column] || it));
    this.drawScale(pen, 100, (it) => `${it}%`);
    this.fill(pen, share(reserved), 1, "reserved", 0.6);
    this.fill(pen, share(used), 1, "used", 0.85);
    this.levelsIn = (at) =>
      `${number(reserved[at])} of ${number(offered[at])} CPUs reserved` +
      (this.run.series.in_use.length ? `, ${number(used[at])} busy` : "");
  }
}

class QueueLength extends Areas {
  draw() {
    const pen = this.begin(84), { mean, most } = this.sample("waiting");
    const peaks = this.view.runs.map((run) => resampled(run.series.waiting, this.view, 1).most[0]);
    const peak = Math.max(...peaks, 1), round = 2 * 10 ** Math.max(Math.floor(Math.log10(peak)) - 1, 0);
    const top = Math.ceil(peak / round) * round;
    this.drawScale(pen, top, count);
    this.fill(pen, most, top, "waiting", 0.3);
    this.fill(pen, mean, top, "waiting", 0.85);
    this.levelsIn = (at) => `jobs waiting: ${number(mean[at])}, at most ${count(most[at])}`;
  }
}
