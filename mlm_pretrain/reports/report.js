// Draws the charts of report.html from the data that report.py puts there. Names only ever become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const { runs } = data;
const shards = data.shards.map(([first, last, loss, source, flagged, name]) => ({ first, last, loss, source, flagged, name }));
const lastStep = Math.max(1, ...runs.map(run => run.steps.last.at(-1) ?? 0));
const readout = document.getElementById("readout");
const MARGIN = { left: 54, right: 22, top: 10, bottom: 20 };
const COLOURS = 6, PIXELS_A_POINT = 4, ALARM = "var(--alarm)";
let view = [0, lastStep];

const colour = place => `var(--c${Math.min(place, COLOURS - 1)})`;
const setColour = place => colour(1 + place % (COLOURS - 1));
const runColour = run => `var(--c${runs.indexOf(run) % COLOURS})`;
const whole = number => number.toLocaleString("en");
const stepsIn = ({ first, last }) => first === last ? `step ${whole(last)}` : `steps ${whole(first)}–${whole(last)}`;
const isInView = ({ first, last }) => last >= view[0] && first - 1 <= view[1];
const nearest = (items, distance) => items.reduce((best, item) => distance(item) < distance(best) ? item : best, items[0]);

function short(value) {
  if (value && Math.abs(value) < 0.01) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", { maximumSignificantDigits: 4, notation: Math.abs(value) < 1e4 ? "standard" : "compact" });
}

function mark(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

const path = (kind, parts, shade = "none") => mark("path", { class: kind, d: parts.join(""), style: `--colour: ${shade}` });
const through = corners => corners.length ? [`M${corners.join("L")}h0`] : [];  // With h0, a lone point shows.

function label(tag, text, shade) {
  const made = Object.assign(document.createElement(tag), { textContent: text, className: shade ? "key" : "" });
  if (shade) made.style.setProperty("--colour", shade);
  return made;
}

// Round values from `low` to `high`: about `count` of them, at least `finest` apart.
function ticks(low, high, count, finest = 0) {
  const rough = Math.max((high - low) / count, finest), power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find(factor => factor * power >= rough * 0.999);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, n) => (first + n) * gap || 0);
}

// The part of a curve that is in view, merged into at most `most` points.
function merged(steps, key, most) {
  const { mean, weight, low = mean, high = mean } = steps[key];
  const places = [...mean.keys()].filter(n => mean[n] !== null && isInView({ first: steps.first[n], last: steps.last[n] }));
  const size = Math.ceil(places.length / most), points = [];
  for (let start = 0; start < places.length; start += size) {
    const group = places.slice(start, start + size), sum = term => group.reduce((total, n) => total + term(n), 0);
    const first = steps.first[group[0]], last = steps.last[group.at(-1)];
    points.push({
      first, last, step: (first + last) / 2,
      mean: sum(n => mean[n] * weight[n]) / sum(n => weight[n]),
      low: Math.min(...group.map(n => low[n])),
      high: Math.max(...group.map(n => high[n])),
    });
  }
  return points;
}

// A chart is a list of layers. Each has the `values` that must fit, `draw(x, y)`, legend `keys`, and `read(step)`.

function curveLayer(run, key, width, name = run.name) {
  const points = merged(run.steps, key, width / PIXELS_A_POINT), shade = runColour(run);
  return {
    values: points.flatMap(point => [point.low, point.high]),
    keys: name ? [[name, shade]] : [],
    draw(x, y) {
      const edge = key => points.map(point => [x(point.step), y(point[key])]);
      return [
        path("band", through([...edge("high"), ...edge("low").reverse()]), shade),
        path(points.length === 1 ? "dots" : "line", through(edge("mean")), shade),
      ];
    },
    read(step) {
      const point = nearest(points, one => Math.abs(one.step - step));
      if (!point) return [];
      const range = point.low < point.high ? ` (${short(point.low)} to ${short(point.high)})` : "";
      return [[`${run.name ? `${run.name}, ` : ""}${stepsIn(point)}: ${short(point.mean)}${range}`, shade]];
    },
  };
}

function heldOutLayer(name, scores, shade) {
  const all = scores.filter(([, loss]) => loss !== null);
  // With one more on each side, so that the line runs to the edges.
  const shown = all.filter((_, n) => (all[n + 1] ?? all[n])[0] >= view[0] && (all[n - 1] ?? all[n])[0] <= view[1]);
  return {
    values: shown.map(([, loss]) => loss),
    keys: [[name, shade]],
    draw(x, y) {
      const corners = shown.map(([step, loss]) => [x(step), y(loss)]);
      const dots = corners.length < 60 ? corners.map(corner => `M${corner}h0`) : [];
      return [path("line held-out", through(corners), shade), path("dots", dots, shade)];
    },
    read(step) {
      const score = nearest(shown, ([at]) => Math.abs(at - step));
      return score ? [[`${name}, step ${whole(score[0])}: ${short(score[1])}`, shade]] : [];
    },
  };
}

// Marks that fall on the same pixels are drawn once, which keeps a hundred thousand shards quick.
const distinct = (items, part) => [...new Set(items.map(part))];

function boundaryLayer(shown, bottom) {
  const flagged = shown.filter(shard => shard.flagged);
  return {
    values: [],
    keys: flagged.length ? [["flagged shard", ALARM]] : [],
    draw(x) {
      const at = step => Math.round(x(step)) + 0.5;
      return [
        path("flags", distinct(flagged, shard => `M${at(shard.first - 1)},0V${bottom}H${at(shard.last)}V0z`)),
        path("boundaries", distinct(shown, shard => `M${at(shard.last)},${bottom}v-7`)),
      ];
    },
    read: step => shown.filter(shard => shard.first <= step && step <= shard.last).slice(0, 1).map(shard => [shard.name]),
  };
}

function shardLayer(shown) {
  const scored = shown.filter(shard => shard.loss !== null);
  const shade = shard => shard.flagged ? ALARM : colour(shard.source);
  const names = [...data.sources];
  if (names.length > COLOURS) names.splice(COLOURS - 1, Infinity, "other sources");
  return {
    values: scored.map(shard => shard.loss),
    keys: names.map((name, place) => [name, colour(place)]),
    draw(x, y) {
      const bar = shard => `M${Math.round(x(shard.first - 1))},${Math.round(y(shard.loss))}H${Math.round(x(shard.last))}`;
      const bars = one => path("bars", distinct(scored.filter(shard => shade(shard) === one), bar), one);
      return [...names.map((_, place) => colour(place)), ALARM].map(bars);
    },
    read(step) {
      const shard = nearest(scored, one => Math.max(one.first - step, step - one.last, 0));
      if (!shard) return [];
      return [[shard.name, shade(shard)], [`${stepsIn(shard)}: ${short(shard.loss)}`], [data.sources[shard.source]]];
    },
  };
}

function layersOf(id, width, bottom) {
  if (id.startsWith("set-")) {
    const scored = run => run.heldOut.filter(([, , digest]) => id === `set-${digest}`);
    return runs.flatMap(run => scored(run).map(([, scores]) => heldOutLayer(run.name, scores, runColour(run))));
  }
  if (id === "loss" && runs.length > 1) return runs.map(run => curveLayer(run, id, width));
  if (id !== "loss" && id !== "shards") {
    const scale = id === "waiting" ? [0, 10] : [0];  // A wait of a thousandth must not fill its chart.
    return [...runs.map(run => curveLayer(run, id, width)), { values: scale, keys: [], draw: () => [], read: () => [] }];
  }
  const shown = shards.filter(isInView), boundaries = boundaryLayer(shown, bottom);
  if (id === "shards") return [shardLayer(shown), { ...boundaries, read: () => [] }];
  const sets = runs[0].heldOut.map(([name, scores], place) => heldOutLayer(name, scores, setColour(place)));
  return [curveLayer(runs[0], id, width, "training"), ...sets, boundaries];
}

function extent(values) {
  if (!values.length) return [0, 1];
  const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  const room = Math.max(high - low, high / 50) * 0.08 || 1;
  return [Math.max(0, low - room), high + room];
}

function draw(figure) {
  const svg = figure.querySelector("svg"), box = svg.getBoundingClientRect();
  // A hidden frame has no size, and nor has a page for a moment while it is captured.
  const { left, top } = MARGIN, right = Math.max(left + 80, box.width - MARGIN.right), bottom = Math.max(top + 50, box.height - MARGIN.bottom);
  const layers = layersOf(figure.id, right - left, bottom), [low, high] = extent(layers.flatMap(layer => layer.values));
  const x = step => left + (step - view[0]) / (view[1] - view[0]) * (right - left);
  const y = value => bottom - (value - low) / (high - low) * (bottom - top);
  const across = ticks(...view, (right - left) / 75, 1), up = ticks(low, high, (bottom - top) / 24);

  const clip = mark("clipPath", { id: `clip-${figure.id}` }), plot = mark("g", { "clip-path": `url(#clip-${figure.id})` });
  clip.append(mark("rect", { x: left - 4, width: right - left + 8, y: top - 4, height: bottom - top + 8 }));
  plot.append(...layers.flatMap(layer => layer.draw(x, y)));
  svg.replaceChildren(
    path("grid", [...up.map(y), bottom].map(at => `M${left},${Math.round(at) + 0.5}H${right}`)),
    ...up.map(value => mark("text", { x: left - 10, y: y(value) + 4, "text-anchor": "end" }, short(value))),
    ...across.map(step => mark("text", { class: "step", x: x(step), y: bottom + 16, "text-anchor": "middle" }, whole(step))),
    clip, plot, mark("rect", { class: "cursor", y: top, height: bottom - top }),
  );
  figure.querySelector(".legend").replaceChildren(...layers.flatMap(layer => layer.keys).map(key => label("span", ...key)));

  const stepAt = ({ clientX }) => {
    const share = (clientX - svg.getBoundingClientRect().left - left) / (right - left);
    return Math.round(view[0] + Math.min(1, Math.max(0, share)) * (view[1] - view[0]));
  };
  return { svg, x, stepAt, read: step => layers.flatMap(layer => layer.read(step)) };
}

// The cursor, or the span that is being dragged, shows in every chart at once.
function point(charts, from, to) {
  for (const { svg, x } of charts) {
    const cursor = svg.querySelector(".cursor");
    cursor.setAttribute("x", x(Math.min(from, to)));
    cursor.setAttribute("width", Math.abs(x(to) - x(from)) + 1);
  }
}

function tell(lines, { clientX, clientY }) {
  readout.replaceChildren(...lines.map(line => label("div", ...line)));
  readout.hidden = !lines.length;
  readout.style.left = "0";  // Measured where nothing narrows it.
  readout.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - readout.offsetWidth - 20))}px`;
  readout.style.top = `${Math.min(clientY + 14, innerHeight - readout.offsetHeight)}px`;
}

function show(from, to) {
  view = [Math.max(0, from), Math.min(lastStep, to)];
  document.getElementById("reset").hidden = view[0] === 0 && view[1] === lastStep;
  const charts = [...document.querySelectorAll("figure")].map(draw);
  for (const { svg, x, stepAt, read } of charts) {
    let start = null;
    svg.onpointerdown = event => {
      if (event.button) return;
      start = stepAt(event);
      svg.setPointerCapture(event.pointerId);
    };
    svg.onpointermove = event => {
      point(charts, start ?? stepAt(event), stepAt(event));
      tell(read(stepAt(event)), event);
    };
    svg.onpointerup = event => {
      const ends = [start ?? stepAt(event), stepAt(event)].sort((a, b) => a - b);
      start = null;
      if (x(ends[1]) - x(ends[0]) > 5) show(...ends);
    };
    svg.onpointerleave = () => {
      start = null;
      readout.hidden = true;
      document.querySelectorAll(".cursor").forEach(cursor => cursor.removeAttribute("width"));
    };
    svg.ondblclick = () => show(0, lastStep);
  }
}

for (const button of document.querySelectorAll("button[data-from]")) {
  const from = Number(button.dataset.from), to = Number(button.dataset.to), room = Math.max(5 * (to - from + 1), lastStep / 200);
  button.onclick = () => {
    show(Math.floor(from - room), Math.ceil(to + room));
    document.getElementById("controls").scrollIntoView();
  };
}
document.getElementById("reset").onclick = () => show(0, lastStep);
addEventListener("resize", () => show(...view));
show(0, lastStep);
