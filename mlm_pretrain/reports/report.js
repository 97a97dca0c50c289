// Draws the layers of report.layers.js, and lets a mouse, a finger or the keyboard read them and zoom.

const readout = document.getElementById("readout"), reset = document.getElementById("reset");
const MARGIN = { left: 48, right: 26, top: 10, bottom: 20 };
const NARROWEST = Math.min(lastStep, 2 * Math.max(...runs.map(run => run.size)));  // in steps
const charts = [...document.querySelectorAll("figure")].map(figure => ({ figure, svg: figure.querySelector("svg") }));
let cursor = null;  // the step that was last read

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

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

function extent(values) {
  const low = values.reduce((a, b) => Math.min(a, b)), high = values.reduce((a, b) => Math.max(a, b));
  const room = Math.max(high - low, high / 50) * 0.08 || 1;
  return [Math.max(0, low - room), high + room];
}

function draw(chart) {
  const { figure, svg } = chart, isLanes = figure.id === "events";
  if (isLanes) svg.style.height = `${lanes.length * LANE + MARGIN.top + MARGIN.bottom}px`;
  // A hidden frame has no size, and nor has a page for a moment while it is captured.
  const { left, top } = MARGIN, box = svg.getBoundingClientRect();
  const right = Math.max(left + 80, box.width - MARGIN.right), bottom = Math.max(top + LANE, box.height - MARGIN.bottom);
  const layers = layersOf(figure.id, right - left, bottom), all = part => layers.flatMap(layer => layer[part] ?? []);
  const stops = [...new Set(all("stops").map(step => clamp(step, ...view)))].sort((a, b) => a - b);
  const hasScale = stops.length && !isLanes, [low, high] = hasScale ? extent(all("values")) : [0, 1];
  const stepsAPixel = (view[1] - view[0]) / (right - left);
  const x = step => left + (step - view[0]) / stepsAPixel, y = value => bottom - (value - low) / (high - low) * (bottom - top);
  const across = ticks(...view, (right - left) / (20 + 6 * whole(view[1]).length), 1), up = hasScale ? ticks(low, high, (bottom - top) / 22) : [];

  const clip = mark("clipPath", { id: `clip-${figure.id}` }), plot = mark("g", { "clip-path": `url(#clip-${figure.id})` });
  clip.append(mark("rect", { x: left - 4, width: right - left + 8, y: top - 4, height: bottom - top + 8 }));
  plot.append(...layers.flatMap(layer => layer.draw?.(x, y) ?? []));
  if (!hasScale && !isLanes) plot.append(mark("text", { class: "nothing", x: left, y: bottom / 2 }, "These steps have no value."));
  svg.replaceChildren(
    path("grid", [...up.map(y), ...isLanes ? [] : [bottom]].map(at => `M${left},${Math.round(at) + 0.5}H${right}`)),
    ...up.map(value => mark("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, short(value))),
    ...across.map(step => mark("text", { class: "step", x: x(step), y: bottom + 16, "text-anchor": "middle" }, whole(step))),
    clip, plot, mark("rect", { class: "cursor", y: top, height: bottom - top }),
  );
  figure.querySelector(".legend").replaceChildren(...[...new Map(all("keys"))].map(key => label("span", ...key)));

  chart.stepAt = ({ clientX }) => clamp(Math.round(view[0] + (clientX - svg.getBoundingClientRect().left - left) * stepsAPixel), ...view);
  chart.read = (step, pixels) => layers.flatMap(layer => layer.read?.(step, Math.floor(pixels * stepsAPixel)) ?? []);
  Object.assign(chart, { x, stops });
}

function show(from, to) {
  const width = clamp(Math.round(to - from), NARROWEST, lastStep), start = clamp(Math.round((from + to - width) / 2), 0, lastStep - width);
  view = [start, start + width];
  reset.hidden = width === lastStep;
  readout.replaceChildren();
  charts.forEach(draw);
}

// The cursor, or the span that is being dragged, shows in every chart at once.
function point(from, to) {
  for (const { svg, x } of charts) {
    const line = svg.querySelector(".cursor");
    line.setAttribute("x", x(Math.min(from, to)));
    line.setAttribute("width", Math.abs(x(to) - x(from)) + 1);
  }
}

// The values go beside a mouse. Otherwise they go above the chart or below it, where no finger hides them.
function tell(chart, step, pointer) {
  point(cursor = step, step);
  readout.replaceChildren(...chart.read(step, { mouse: 3, touch: 10, pen: 5 }[pointer?.pointerType] ?? 0).map(line => label("div", ...line)));
  const box = chart.svg.getBoundingClientRect(), { offsetWidth: width, offsetHeight: height } = readout, at = box.left + chart.x(step);
  const room = document.documentElement.clientWidth - width - 8;
  const [left, top] = pointer?.pointerType === "mouse"
    ? [at + 14 > room ? at - width - 14 : at + 14, Math.min(pointer.clientY + 14, innerHeight - height)]
    : [at - width / 2, box.top >= height ? box.top - height : box.bottom];
  Object.assign(readout.style, { left: `${clamp(left, 8, room) + scrollX}px`, top: `${top + scrollY}px` });
}

function hush() {
  readout.replaceChildren();
  document.querySelectorAll(".cursor").forEach(line => line.removeAttribute("width"));
}

function followPointer(chart) {
  const { svg } = chart;
  let start = null;
  const isDrag = event => start && Math.abs(event.clientX - start.clientX) > (event.pointerType === "mouse" ? 5 : 20);
  svg.onpointerdown = event => {
    if (event.button) return;
    start = event;
    svg.setPointerCapture(event.pointerId);
    tell(chart, chart.stepAt(event), event);
  };
  svg.onpointermove = event => {
    tell(chart, chart.stepAt(event), event);
    if (isDrag(event)) point(chart.stepAt(start), chart.stepAt(event));
  };
  svg.onpointerup = event => {
    if (isDrag(event)) show(...[start, event].map(chart.stepAt).sort((a, b) => a - b));
    start = null;
  };
  svg.onpointercancel = () => {  // The finger is scrolling the page.
    start = null;
    hush();
  };
  svg.onpointerleave = event => event.pointerType === "mouse" && hush();  // A finger's values stay when it lifts.
  svg.ondblclick = () => show(0, lastStep);
}

function followKeys(chart) {
  const here = () => cursor !== null && cursor === clamp(cursor, ...view) ? cursor : chart.stops.at(-1) ?? view[1];
  const after = step => chart.stops.find(stop => stop > step) ?? chart.stops.at(-1);
  const before = step => chart.stops.findLast(stop => stop < step) ?? chart.stops[0];
  const zoom = factor => step => {
    const reach = (view[1] - view[0]) * factor / 2;
    show(step - reach, step + reach);
    return step;
  };
  const moves = {
    ArrowRight: after, ArrowLeft: before, Home: () => chart.stops[0], End: () => chart.stops.at(-1),
    PageDown: step => after(step + (view[1] - view[0]) / 10), PageUp: step => before(step - (view[1] - view[0]) / 10),
    "+": zoom(0.5), "=": zoom(0.5), "-": zoom(2), Escape: zoom(lastStep),
  };
  chart.svg.onkeydown = event => {
    if (!Object.hasOwn(moves, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    tell(chart, moves[event.key](here()) ?? here());
  };
  chart.svg.onfocus = () => chart.svg.matches(":focus-visible") && tell(chart, here());
  chart.svg.onblur = () => document.querySelector("svg:active") || hush();
}

for (const button of document.querySelectorAll("button[data-chart]")) {
  const first = Number(button.dataset.from), last = Number(button.dataset.to), steps = last - first + 1;
  // On a short run it still leaves steps out, unless the shard has them all.
  const room = Math.floor(Math.min(Math.max(5 * steps, 5 * NARROWEST), (lastStep - steps) / 4));
  button.onclick = () => {
    const chart = charts.find(({ figure }) => figure.id === button.dataset.chart);
    chosenShard = shards.find(shard => shard.name === button.dataset.name && shard.first === first);
    show(Math.max(0, first - 1 - room), Math.min(lastStep, last + room));
    chart.svg.scrollIntoView({ block: "center" });
    chart.svg.focus();
    tell(chart, middle({ first, last }));
  };
}

for (const list of document.querySelectorAll(".list:has(tbody tr:nth-child(11))")) {
  const button = label("button", `Show all ${list.querySelector("tbody").rows.length} rows`);
  button.onclick = () => {
    list.classList.remove("folded");
    button.remove();
  };
  list.classList.add("folded");
  list.append(button);
}

for (const chart of charts) {
  followPointer(chart);
  followKeys(chart);
}
addEventListener("pointerdown", event => event.target.closest("svg") || hush());
reset.onclick = () => show(0, lastStep);
let drawnWidth = innerWidth;  // A phone also says "resize" whenever its address bar moves.
addEventListener("resize", () => drawnWidth !== innerWidth && (drawnWidth = innerWidth, show(...view)));
show(0, lastStep);
