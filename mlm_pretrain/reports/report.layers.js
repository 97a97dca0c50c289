// What each chart shows of the data that report.py puts in the page. Names only ever become text nodes.
//
// A chart is a list of layers. A layer may have `values` that must fit, legend `keys`, `stops` for the arrow keys,
// `draw(x, y)`, and `read(step, reach)`, which gives the lines of the readout for what is within `reach` steps.

const data = JSON.parse(document.getElementById("data").textContent);
const { runs } = data;
const shards = data.shards.map(([first, last, loss, source, flagged, inPart, name]) => ({ first, last, loss, source, flagged, inPart, name }));
const lastStep = Math.max(...runs.map(run => run.lastStep));
const COLOURS = 10, PIXELS_A_POINT = 4, LANE = 30, MOST_BANDS = 20;
const SHARDS_NAMED = 4;  // as many as --continual trains at once
const EVENTS = { rewound: "rewind", skipped: "skipped step", flagged: "flagged shard", screened: "screened shard", quarantined: "quarantined shard" };
const lanes = Object.keys(EVENTS).filter(kind => data.events[kind]?.length);
let view = [0, lastStep];
let chosenShard = null;  // by a button of a table

const colour = place => `var(--c${place % COLOURS})`;
const whole = number => number.toLocaleString("en");
const stepsIn = ({ first, last }) => first === last ? `step ${whole(last)}` : `steps ${whole(first)}–${whole(last)}`;
const middle = ({ first, last }) => Math.round((first + last) / 2);
const distance = ({ first, last }, step) => Math.max(first - step, step - last, 0);
const isInView = ({ first, last }) => last >= view[0] && first - 1 <= view[1];
const nearest = (items, step) => items.reduce((best, item) => distance(item, step) < distance(best, step) ? item : best, items[0]);

// With one more on each side, so that a line runs to the edges.
const around = points => points.filter((point, n) => isInView({ first: (points[n - 1] ?? point).first + 1, last: (points[n + 1] ?? point).last }));

function short(value) {
  if (value && Math.abs(value) < 0.01 || Math.abs(value) >= 1e15) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", { maximumSignificantDigits: 4, notation: Math.abs(value) < 1e4 ? "standard" : "compact" });
}

function mark(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

// Parts that fall on the same pixels are drawn once.
const path = (kind, parts, shade = "none") => mark("path", { class: kind, d: [...new Set(parts)].join(""), style: `--colour: ${shade}` });
const through = corners => corners.length ? [`M${corners.join("L")}h0`] : [];  // With h0, a lone point shows.

// The part of a curve that is in view, merged into at most `most` points.
function merged(run, key, most) {
  const { mean = [], weight, low = mean, high = mean } = run.curves[key] ?? {};
  const all = mean.map((_, n) => ({ n, first: n * run.size + 1, last: Math.min((n + 1) * run.size, run.lastStep) }));
  const shown = around(all.filter(({ n }) => mean[n] !== null)), size = Math.ceil(shown.length / most), points = [];
  for (let start = 0; start < shown.length; start += size) {
    const group = shown.slice(start, start + size), sum = term => group.reduce((total, { n }) => total + term(n), 0);
    points.push({
      first: group[0].first, last: group.at(-1).last,
      mean: sum(n => mean[n] * weight[n]) / sum(n => weight[n]),
      low: Math.min(...group.map(({ n }) => low[n])),
      high: Math.max(...group.map(({ n }) => high[n])),
    });
  }
  return points;
}

function curveLayer(run, key, width) {
  const { name } = run, points = merged(run, key, width / PIXELS_A_POINT), shade = colour(runs.indexOf(run));
  return {
    values: points.flatMap(point => [point.low, point.high]),
    keys: name && points.length ? [[name, shade]] : [],
    stops: points.map(middle),
    draw(x, y) {
      const edge = key => points.map(point => [x((point.first + point.last) / 2), y(point[key])]);
      return [
        path("band", through([...edge("high"), ...edge("low").reverse()]), shade),
        path(points.length === 1 ? "dots" : "line", through(edge("mean")), shade),
      ];
    },
    read(step) {
      const point = nearest(points, step);
      if (!point) return [];
      const range = point.low < point.high ? ` (${short(point.low)} to ${short(point.high)})` : "";
      return [[`${name ? `${name}, ` : ""}${stepsIn(point)}: ${short(point.mean)}${range}`, shade]];
    },
  };
}

// A set that came late was also tried on the first and the best model. A dotted line leads from those scores.
function heldOutLayer(set, name, shade, key = name) {
  const points = scores => scores.map(([step, loss]) => ({ first: step, last: step, loss }));
  const since = set.scores[0][0], shown = around(points([...set.earlier, ...set.scores]).filter(point => point.loss !== null));
  return {
    values: shown.map(point => point.loss),
    keys: shown.length ? [[key, shade]] : [],
    stops: shown.map(middle),
    draw(x, y) {
      const corners = chosen => shown.filter(chosen).map(point => [x(point.last), y(point.loss)]);
      const few = (x(shown.at(-1)?.last) - x(shown[0]?.last)) / (shown.length - 1) > 12 || shown.length === 1;
      return [
        path("earlier", through(corners(point => point.last <= since)), shade),
        path("line held-out", through(corners(point => point.last >= since)), shade),
        path("dots", corners(point => few || point.last < since).map(corner => `M${corner}h0`), shade),
      ];
    },
    read(step, reach) {
      const score = nearest(shown, step), life = { first: since, last: set.scores.at(-1)[0] };
      if (!score || set.place === null && distance(life, step) > reach) return [];
      return [[`${name}, ${stepsIn(score)}: ${short(score.loss)}`, shade]];
    },
  };
}

// Many bands would hide the curves, and the guards' chart has them all.
function boundaryLayer(shown, bottom) {
  const all = shown.filter(shard => shard.flagged), flagged = all.length > MOST_BANDS ? [] : all;
  const ends = data.isThinned ? [] : shown.filter(shard => !shard.inPart);
  return {
    keys: flagged.length ? [["flagged shard", "var(--flag)"]] : [],
    draw(x) {
      const at = step => Math.round(x(step)) + 0.5, band = ({ first, last }) => `M${at(first - 1)},0V${bottom}H${Math.max(at(last), at(first - 1) + 2)}V0z`;
      return [path("flags", flagged.map(band), "var(--flag)"), path("boundaries", ends.map(shard => `M${at(shard.last)},${bottom}v-7`))];
    },
  };
}

// Of the shards at a step, those that stand out come first.
function shardsAt(shown, step, reach) {
  const close = shown.filter(shard => distance(shard, step) <= reach);
  return close.sort((a, b) => (b === chosenShard) - (a === chosenShard) || b.flagged - a.flagged || b.loss - a.loss);
}

function shardLayer(shown) {
  const scored = shown.filter(shard => shard.loss !== null), group = shard => Math.min(shard.source, data.coloured);
  const groups = [...new Set(scored.map(group))].sort((a, b) => a - b);
  return {
    values: scored.map(shard => shard.loss),
    keys: groups.map(place => [place < data.coloured ? data.sources[place] : "other sources", colour(place)]),
    stops: scored.map(middle),
    draw(x, y) {
      const bar = shard => `M${Math.round(x(shard.first - 1))},${Math.round(y(shard.loss))}H${Math.round(x(shard.last))}`;
      return groups.map(place => path("bars", scored.filter(shard => group(shard) === place).map(bar), colour(place)));
    },
    read(step, reach) {
      const close = shardsAt(scored, step, Math.max(reach, scored.length && distance(nearest(scored, step), step)));
      const lines = close.slice(0, SHARDS_NAMED).flatMap(shard => [
        [`${shard.name}${shard.flagged ? " (flagged)" : shard.inPart ? " (in part)" : ""}`, colour(group(shard))],
        [`${stepsIn(shard)}: ${short(shard.loss)}, from ${data.sources[shard.source]}`],
      ]);
      return close.length > SHARDS_NAMED ? [...lines, ["and others with a lower loss"]] : lines;
    },
  };
}

function eventLayer(kind, lane) {
  const shown = data.events[kind].map(([first, last, count]) => ({ first, last, count })).filter(isInView), top = lane * LANE + 8;
  return {
    stops: shown.map(middle),
    draw: x => [
      mark("text", { class: "lane", x: x(view[0]), y: top + 10 }, `${EVENTS[kind]}s`),
      path("grid", [`M${x(view[0])},${top + 20.5}H${x(view[1])}`]),
      path(`marks ${kind}`, shown.map(event => `M${Math.round(x(middle(event)))},${top + 16}v9`), "var(--alarm)"),
    ],
    read(step, reach) {
      const close = shown.filter(event => distance(event, step) <= Math.max(reach, distance(nearest(shown, step), step)));
      if (!close.length) return [];
      const count = close.reduce((total, event) => total + event.count, 0), span = { first: close[0].first, last: close.at(-1).last };
      const when = { rewound: "to", screened: "after", quarantined: "after", flagged: "ending at" }[kind] ?? "at";
      return [[`${whole(count)} ${EVENTS[kind]}${count === 1 ? "" : "s"} ${when} ${stepsIn(span)}`]];
    },
  };
}

function layersOf(id, width, bottom) {
  if (id === "events") return lanes.map(eventLayer);
  if (id.startsWith("set-")) {
    const sets = run => run.heldOut.filter(set => id === `set-${set.digest}`).slice(-1);
    return runs.flatMap((run, place) => sets(run).map(set => heldOutLayer(set, run.name ?? set.name, colour(place))));
  }
  if (id === "heldOut") {
    return runs[0].heldOut.filter(set => !set.isTask).map(set => set.place === null
      ? heldOutLayer(set, set.name, "var(--past)", "sets no longer scored")
      : heldOutLayer(set, set.name, colour(1 + set.place % (COLOURS - 1))));
  }
  const shown = shards.filter(isInView), boundaries = boundaryLayer(shown, bottom);
  if (id === "shards") return [boundaries, shardLayer(shown)];
  const curves = runs.map(run => curveLayer(run, id, width));
  // These axes start at 0, and a wait of a thousandth must not fill its chart.
  if (id !== "loss") return [...curves, { values: { waiting: [0, 10], replay: [0, 100] }[id] ?? [0] }];
  const names = { read: step => shardsAt(shown, step, 0).slice(0, SHARDS_NAMED).map(shard => [`shard ${shard.name}`]) };
  return [...curves, boundaries, names];
}
