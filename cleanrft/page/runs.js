// The top of the page: the names of the runs, their curves and their flags.

function flagRows(title, names) {
  const heads = runs.map((run, number) => keyed("th", number, run.name));
  const cells = (name) => runs.map((run) => element("td", run.flags[name] ?? "–"));
  const row = (name) => element("tr", element("th", name), ...cells(name));
  return names.length ? [element("tr", element("th", title), ...heads), ...names.map(row)] : [];
}

function showRuns() {
  document.title = `${runs.map((run) => run.name).join(", ")} · cleanrft`;
  document.body.classList.toggle("many-runs", runs.length > 3);
  $("names").append(...runs.map((run, number) => keyed("span", number, run.name)));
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
