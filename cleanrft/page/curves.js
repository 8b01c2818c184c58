// A metric's curves. A point whose value is null was not finite.

// A run's line has a colour, a dash and a marker. The counts differ, so 20 runs are told apart without colour.
const COLOURS = 12;
const DASHES = ["none", "5 2", "1.5 1.5", "6 1.5 1.5 1.5"];
const MARKERS = [
  "m-2.2,0a2.2,2.2 0 1 0 4.4,0a2.2,2.2 0 1 0 -4.4,0", // a disc
  "m0,-3l3,5h-6z", // a triangle
  "m-2,-2h4v4h-4z", // a square
  "m0,3l3,-5h-6z", // a triangle on its tip
  "m0,-3.2l2.4,3.2l-2.4,3.2l-2.4,-3.2z", // a diamond
];
const CROSS = "m-2.5,-2.5l5,5m0,-5l-5,5";
const MAX_MARKERS = 12; // on a line
const FRAME = { left: 42, right: 236, top: 10, bottom: 76, crosses: 4 };

const colour = (run) => `run-${run % COLOURS}`;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const stamped = (figure, places) => places.map((place) => `M${place}${figure}`).join("");

function runLine(run, path, marked) {
  const line = shape("path", { class: "line", d: path, "stroke-dasharray": DASHES[run % DASHES.length] });
  const markers = shape("path", { class: "markers", d: stamped(MARKERS[run % MARKERS.length], marked) });
  return shape("g", { class: colour(run) }, line, markers);
}

// Text in a run's colour, after a piece of its line.
function keyed(tag, run, text) {
  const swatch = shape("svg", { class: "swatch", viewBox: "0 0 24 9" }, runLine(run, "M0,4.5H24", ["18,4.5"]));
  const node = element(`${tag}.${colour(run)}`, runs.length > 1 && swatch, text);
  node.title = runs[run].name;
  return node;
}

// The line has a gap at each value that is not finite, and a cross above the gap.
function drawLine(points, run, x, y) {
  const isFiniteAt = (place) => Number.isFinite(points[place]?.[1]);
  const stride = Math.ceil(points.length / MAX_MARKERS);
  const [moves, marked, crossed] = [[], [], []];
  points.forEach(([step, value], place) => {
    if (value === null) {
      crossed.push(`${x(step)},${FRAME.crosses}`);
      return;
    }
    const at = `${x(step)},${y(value)}`;
    moves.push(isFiniteAt(place - 1) ? `L${at}` : `M${at}`);
    const isAlone = !isFiniteAt(place - 1) && !isFiniteAt(place + 1);
    if (isAlone || place % stride === run % stride) marked.push(at);
  });
  const line = runLine(run, moves.join(""), marked);
  if (crossed.length) line.append(shape("path", { class: "not-finite", d: stamped(CROSS, crossed) }));
  return line;
}

function chart(metric) {
  const lines = runs.map((run) => run.curves[metric] ?? []);
  const steps = unique(lines.flat().map(([step]) => step)).sort((a, b) => a - b);
  const logged = lines.flat().map(([, value]) => value);
  const values = logged.filter(Number.isFinite).sort((a, b) => a - b);
  const [first, last, low, high] = [steps[0], steps.at(-1), values[0], values.at(-1)];
  const hasCrosses = values.length < logged.length;
  const { left, right, bottom } = FRAME;
  const top = hasCrosses ? FRAME.top + 8 : FRAME.top;
  const x = (step) => left + (right - left) * (last > first ? (step - first) / (last - first) : 0.5);
  const y = (value) => bottom - (bottom - top) * (high > low ? (value - low) / (high - low) : 0.5);

  const svg = shape("svg", { class: "chart", viewBox: "0 0 240 94" });
  const label = (height, text) => shape("text", { x: left - 6, y: height + 3, "text-anchor": "end" }, text);
  for (const value of unique([low, high]).filter(Number.isFinite))
    svg.append(shape("path", { d: `M${left},${y(value)}H${right}` }), label(y(value), rounded(value)));
  if (hasCrosses) svg.append(label(FRAME.crosses, "NaN"));
  for (const step of unique([first, last]))
    svg.append(shape("text", { x: x(step), y: 92, "text-anchor": "middle" }, step));
  svg.append(...lines.map((points, run) => drawLine(points, run, x, y)));
  const readout = makeReadable(svg, metric, lines, steps, x);
  return element("figure", element("figcaption", element("b", metric), readout), svg);
}

// Gives the element that shows each run's value at the step which a mouse, a finger or the keys point to.
function makeReadable(svg, metric, lines, steps, x) {
  const readout = element("div");
  const cursor = shape("path", { class: "cursor" });
  let current; // a step, or undefined for each run's latest
  function read(step) {
    current = step;
    const isLatest = step === undefined;
    const points = lines.map((line) => (isLatest ? line.at(-1) : line.find(([own]) => own === step)));
    const values = points.map((point) => (point?.[1] === null ? "not finite" : rounded(point?.[1])));
    const when = isLatest ? "latest" : `at step ${step}`;
    readout.replaceChildren(...values.map((value, run) => keyed("span", run, value)), element("span.quiet", when));
    cursor.setAttribute("d", isLatest ? "" : `M${x(step)},0V${FRAME.bottom}`);
    svg.ariaValueNow = step ?? steps.at(-1);
    svg.ariaValueText = `${when}: ${values.map((value, run) => `${runs[run].name} ${value}`).join(", ")}`;
  }
  function stepAt(event) {
    const place = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const share = (place.x - FRAME.left) / (FRAME.right - FRAME.left);
    return nearest(steps, steps[0] + share * (steps.at(-1) - steps[0]));
  }
  svg.onpointerdown = svg.onpointermove = (event) => read(stepAt(event));
  svg.onpointerleave = (event) => {
    if (event.pointerType === "mouse") read(); // a finger leaves as soon as it lifts
  };
  svg.onclick = (event) => goToStep(stepAt(event));
  svg.onkeydown = (event) => {
    if (hasModifier(event)) return;
    const place = steps.indexOf(current ?? steps.at(-1));
    const stride = Math.ceil(steps.length / 10);
    const moves = { ArrowLeft: -1, ArrowRight: 1, PageUp: -stride, PageDown: stride, Home: -Infinity, End: Infinity };
    if (event.key === "Enter") goToStep(steps[place]);
    else if (event.key in moves) read(steps[Math.max(0, Math.min(place + moves[event.key], steps.length - 1))]);
    else return;
    event.preventDefault();
  };
  Object.assign(svg, { tabIndex: 0, role: "slider", ariaLabel: `${metric} by step` });
  Object.assign(svg, { ariaValueMin: steps[0], ariaValueMax: steps.at(-1) });
  svg.append(cursor);
  read();
  return readout;
}
