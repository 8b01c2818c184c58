// From the reader's choices to the controls, the list and the notes. Nothing else decides what they show.

const LIST_LENGTH = 200; // of groups that are drawn at once
const groups = readGroups();
const view = {}; // what the choices have come to

// `options` are pairs of a value and its label. A choice that is not on offer gives way to the preferred value.
function offer(id, options, choice, preferred = options[0][0]) {
  $(id).replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  $(id).value = options.some(([value]) => value === choice) ? choice : preferred;
  $(id).parentNode.hidden = options.length < 2;
  return $(id).value;
}

const plainOptions = (values) => unique(values).map((value) => [value, value]);
const oneOfEachPlace = (some) => [...Map.groupBy(some, placeOf).values()].map(([first]) => first);
const whole = (places) => places.filter((place) => !place.isHalfWritten);

function chooseGroups(choices) {
  const names = groups.map((group) => runs[group.run].name);
  const inOrder = runs.map((run) => run.name).filter((name) => names.includes(name));
  const run = offer("run", plainOptions(inOrder), choices.run, inOrder.at(-1));
  const ofRun = groups.filter((group) => runs[group.run].name === run);
  const set = offer("set", plainOptions(ofRun.map((group) => group.set)), choices.set);
  const ofSet = ofRun.filter((group) => group.set === set);
  const places = oneOfEachPlace(ofSet);
  const steps = places.map((place) => [String(place.step), withState(place.step, place)]);
  if (steps.length > 1) steps.push(["all", "all"]);
  const step = offer("step", steps, choices.step, (whole(places).at(-1) ?? places.at(-1)).step);
  return { ofRun, chosen: ofSet.filter((group) => step === "all" || String(group.step) === step) };
}

// The last evaluation of the run before, or else of the last run. Within a run its first, or else its last.
function usualComparison(own, places) {
  const ofOtherRuns = places.filter((place) => place.run !== own.run);
  if (ofOtherRuns.length) return ofOtherRuns.findLast((place) => place.run < own.run) ?? ofOtherRuns.at(-1);
  return places.find((place) => place.step < own.step) ?? places.at(-1);
}

// `own` is any of the chosen groups.
function chooseComparison(own, choice) {
  const compares = own.heldOut && $("step").value !== "all";
  const comparable = groups.filter((group) => compares && group.set === own.set && inTime(group, own) !== 0);
  const places = oneOfEachPlace(comparable);
  const options = places.map((place) => [placeOf(place), withState(placeOf(place), place)]);
  const usual = usualComparison(own, whole(places));
  const place = offer("other", [["", "nothing"], ...options], choice, usual ? placeOf(usual) : "");
  const others = comparable.filter((group) => placeOf(group) === place);
  view.others = new Map(others.map((group) => [group.identity, group]));
  view.earlierFirst = (ofOwn, ofOther) => (inTime(own, others[0]) < 0 ? [ofOwn, ofOther] : [ofOther, ofOwn]);
}

// The earlier and the later group of a problem, or the group alone.
function sidesOf(group) {
  const other = view.others.get(group.identity);
  return other ? view.earlierFirst(group, other) : [group];
}

function gainOf(group) {
  const [earlier, later] = sidesOf(group);
  return later ? later.accuracy - earlier.accuracy : NaN;
}

const FILTERS = {
  any: () => true,
  right: (episode) => episode.outcome === "right",
  wrong: (episode) => episode.outcome === "wrong" || episode.outcome === "truncated",
  undecided: (episode) => episode.outcome === "undecided",
  truncated: (episode) => Boolean(episode.truncated),
  failed: (episode) => episode.outcome === "failed",
  "rewards differ": (_, group) => unique(group.episodes.map(({ reward }) => reward).filter(Number.isFinite)).length > 1,
  "right more often": (_, group) => gainOf(group) > 0,
  "right less often": (_, group) => gainOf(group) < 0,
};

function listEntry(group) {
  const marksOf = (side) => side.episodes.map(({ outcome }) => element(`span.mark.${outcome}`, MARKS[outcome]));
  const sides = sidesOf(group);
  const marks = sides.flatMap((side, place) => [place > 0 && " → ", ...marksOf(side)]);
  const step = $("step").value === "all" && `${withState(`step ${group.step}`, group)} `;
  const rewards = sides.map((side) => rounded(side.reward)).join(" → ");
  const scores = element("span.scores", element("span", step, ...marks), element("span", rewards));
  const button = element("button", element("span.question", group.question.slice(0, 300)), scores);
  button.onclick = () => openGroup(group);
  button.tabIndex = -1;
  return button;
}

function listUpTo(length) {
  for (const group of view.groups.slice($("list").childElementCount, length)) $("list").append(listEntry(group));
}

function showGroup(group) {
  view.group = group;
  $("reader").replaceChildren();
  if (!group) return;
  drawGroup(group);
  const place = view.groups.indexOf(group);
  if (place >= $("list").childElementCount) listUpTo(place + LIST_LENGTH);
  const buttons = [...$("list").children];
  buttons.forEach((button, own) => {
    button.ariaCurrent = own === place;
    button.tabIndex = own === place ? 0 : -1; // the list is one stop of the Tab key
  });
  if ($("list").contains(document.activeElement)) buttons[place].focus({ preventScroll: true });
  reveal($("list"), buttons[place]);
}

const isSampled = (group) => sampledKinds.includes(group.heldOut ? "held-out" : "training");
const isExcerpt = ({ lead }) => !lead.file.includes("/"); // it is in neither eval/ nor train/

// A first use is called that only if no episode before it can be missing from the page.
function scopeOfFirstUse(ofSet) {
  const isThePhrase = $("search").value.toLowerCase() === phrase.toLowerCase();
  if (isSampled(ofSet[0]) && !isThePhrase) return " in the sample";
  if (!hasAllSteps || (phrase && !isThePhrase)) return " on this page";
  return ofSet.some(isExcerpt) ? " in the few episodes that the run kept" : "";
}

function showFirstUses(ofRun) {
  $("first-use").replaceChildren();
  if (!view.pattern) return;
  for (const group of firstUses(ofRun, view.pattern)) {
    const scope = scopeOfFirstUse(ofRun.filter((one) => one.set === group.set));
    const button = element("button", `First use${scope}: step ${group.step} of ${group.set}`);
    button.onclick = () => choose({ set: group.set, step: "all", outcome: "any" });
    $("first-use").append(button);
  }
}

function showNotes(chosen) {
  const own = [];
  if (chosen.some((group) => isExcerpt(group) && group.lead.outcome !== "ungraded"))
    own.push("The run kept only a few of these episodes.");
  if (chosen.some((group) => group.lead.isByMarks))
    own.push("This run marked trained text with « and », so where the text has these too, the labels may be wrong.");
  const unpaired = chosen.filter((group) => !view.others.has(group.identity));
  if (view.others.size && unpaired.length)
    own.push(`The comparison leaves out ${counted(unpaired.length, "problem")} that ${$("other").value} lacks.`);
  $("notes").textContent = [...notes, ...own].join(" ");
}

function showCount(chosen, matching) {
  const total = chosen.flatMap((group) => group.episodes).length;
  const share = matching.size < total ? `${matching.size.toLocaleString("en")} of ` : "";
  const count = `${share}${counted(total, "episode")}, in ${counted(view.groups.length, "group")}`;
  $("count").textContent = isSampled(chosen[0]) ? `${count} of the sample` : count;
}

function show(choices) {
  const { ofRun, chosen } = chooseGroups(choices);
  chooseComparison(chosen[0], choices.other);
  const filters = Object.keys(FILTERS).filter((name) => view.others.size || !name.endsWith("often"));
  const filter = FILTERS[offer("outcome", plainOptions(filters), choices.outcome)];
  $("search").value = choices.search ?? "";
  view.pattern = patternOf($("search").value);
  const passing = (group) =>
    group.episodes.filter((episode) => filter(episode, group) && (!view.pattern || mentions(episode, view.pattern)));
  const matching = new Set(chosen.flatMap(passing));
  view.matches = (episode) => matching.has(episode);
  view.groups = chosen.filter((group) => group.episodes.some(view.matches));

  showCount(chosen, matching);
  showFirstUses(ofRun);
  showNotes(chosen);
  $("list").replaceChildren();
  listUpTo(LIST_LENGTH);
  const ofProblem = view.groups.filter((group) => group.identity === choices.problem);
  showGroup(ofProblem.find((group) => String(group.step) === choices.at) ?? ofProblem[0] ?? view.groups[0]);
}
