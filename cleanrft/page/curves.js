// The curves and the flags.

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

function chart(metric) {
  const lines = runs.map((run) => run.curves[metric] ?? []);
  const steps = unique(lines.flat().map(([step]) => step)).sort((a, b) => a - b);
  const values = lines
    .flat()
    .map(([, value]) => value)
    .sort((a, b) => a - b);
  const [first, last, low, high] = [steps[0], steps.at(-1), values[0], values.at(-1)];
  const [left, right, top, bottom] = [42, 236, 10, 76];
  const x = (step) => left + (right - left) * (last > first ? (step - first) / (last - first) : 0.5);
  const y = (value) => bottom - (bottom - top) * (high > low ? (value - low) / (high - low) : 0.5);

  const svg = shape("svg", { viewBox: "0 0 240 94", role: "img", "aria-label": `${metric} by step` });
  for (const value of unique([low, high])) {
    svg.append(shape("path", { d: `M${left},${y(value)}H${right}` }));
    svg.append(shape("text", { x: left - 6, y: y(value) + 3, "text-anchor": "end" }, rounded(value)));
  }
  for (const step of unique([first, last]))
    svg.append(shape("text", { x: x(step), y: 92, "text-anchor": "middle" }, step));
  lines.forEach((line, run) => {
    const places = line.map(([step, value]) => `${x(step)},${y(value)}`);
    if (places.length > 1) svg.append(shape("path", { class: colour(run), d: `M${places.join("L")}` }));
    if (places.length <= 30)
      svg.append(shape("path", { class: `dots ${colour(run)}`, d: places.map((at) => `M${at}h0`).join("") }));
  });

  const readout = element("div");
  function read(step) {
    const points = lines.map((line) => (step === undefined ? line.at(-1) : line.find(([own]) => own === step)));
    const shown = points.map((point, run) => element(`span.${colour(run)}`, rounded(point?.[1])));
    readout.replaceChildren(...shown, element("span.quiet", step === undefined ? "latest" : `at step ${step}`));
  }
  function stepAt(event) {
    const place = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    return nearest(steps, first + ((last - first) * (place.x - left)) / (right - left));
  }
  svg.onpointermove = (event) => read(stepAt(event));
  svg.onpointerleave = () => read();
  svg.onclick = (event) => goToStep(stepAt(event));
  read();
  return element("figure", element("figcaption", element("b", metric), readout), svg);
}

function flagRows(title, names) {
  const heads = runs.map((run, number) => element(`th.${colour(number)}`, run.name));
  const row = (name) => element("tr", element("th", name), ...runs.map((run) => element("td", run.flags[name] ?? "–")));
  return names.length ? [element("tr", element("th", title), ...heads), ...names.map(row)] : [];
}

function showRuns() {
  document.title = `${runs.map((run) => run.name).join(", ")} · cleanrft`;
  $("names").append(...runs.map((run, number) => element(`span.${colour(number)}`, run.name)));
  const logged = unique(runs.flatMap((run) => Object.keys(run.curves).filter((name) => run.curves[name].length)));
  $("curves").append(...metrics.filter((name) => logged.includes(name)).map(chart));
  $("more").ontoggle = () =>
    $("other-curves").replaceChildren(...logged.filter((name) => !metrics.includes(name)).map(chart));
  const flags = unique(runs.flatMap((run) => Object.keys(run.flags)));
  const valuesOf = (name) => unique(runs.flatMap((run) => run.flags[name] ?? [])); // a recipe may lack a flag
  const differs = (name) => name !== "output_dir" && valuesOf(name).length > 1;
  $("differing").append(...flagRows("Flags that differ", flags.filter(differs)));
  $("flags").append(...flagRows("Flag", flags));
}
