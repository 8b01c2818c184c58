// The list of groups, and the controls and keys that choose it. The page starts at the end of this file.

const LIST_LENGTH = 200; // of groups that are drawn at once

function listUpTo(length) {
  const marks = (group) => group.episodes.map(({ outcome }) => element(`span.mark.${outcome}`, MARKS[outcome]));
  for (const group of view.groups.slice(view.buttons.length, length)) {
    const other = view.otherOf(group);
    const step = $("step").value === "all" && `step ${group.step} `;
    const outcomes = element("span", step, ...(other ? [...marks(other), " → "] : []), ...marks(group));
    const rewards = element("span", other && `${rounded(other.reward)} → `, rounded(group.reward));
    const question = element("span.question", group.question.slice(0, 300));
    const button = element("button", question, element("span.scores", outcomes, rewards));
    button.onclick = () => showGroup(group);
    button.tabIndex = -1;
    view.buttons.push(button);
    $("list").append(button);
  }
}

function showGroup(group) {
  view.group = group;
  $("reader").replaceChildren();
  if (!group) return;
  drawGroup(group);
  const place = view.groups.indexOf(group);
  if (place >= view.buttons.length) listUpTo(place + LIST_LENGTH);
  view.buttons.forEach((button, own) => {
    button.ariaCurrent = own === place;
    button.tabIndex = own === place ? 0 : -1; // the list is one stop of the Tab key
  });
  if ($("list").contains(document.activeElement)) view.buttons[place].focus({ preventScroll: true });
  const [box, entry] = [$("list"), view.buttons[place]].map((node) => node.getBoundingClientRect());
  $("list").scrollTop += Math.min(entry.top - box.top, 0) + Math.max(entry.bottom - box.bottom, 0);
}

// Keeps the choice where it is still on offer. A control that offers no choice is hidden.
function offer(id, values, preferred = values[0]) {
  const choice = values.includes($(id).value) && view.touched.has(id) ? $(id).value : preferred;
  $(id).replaceChildren(...values.map((value) => new Option(value || "nothing", value)));
  $(id).value = choice ?? "";
  $(id).parentNode.hidden = values.length < 2;
  return $(id).value;
}

function chooseGroups() {
  const names = unique(groups.map((group) => runs[group.run].name));
  const run = offer("run", names, names.at(-1));
  const ofRun = groups.filter((group) => runs[group.run].name === run);
  const set = offer("set", unique(ofRun.map((group) => group.set)));
  const ofSet = ofRun.filter((group) => group.set === set);
  const steps = unique(ofSet.map((group) => String(group.step)));
  const step = offer("step", steps.length > 1 ? [...steps, "all"] : steps, steps.at(-1));
  const chosen = ofSet.filter((group) => step === "all" || String(group.step) === step);

  // Another run may know the set by another name.
  const mayShareTasks = (group) => group.heldOut && (group.set === set || group.run !== chosen[0].run);
  const comparable = chosen[0].heldOut && step !== "all" ? groups.filter(mayShareTasks) : [];
  const places = unique(comparable.map(placeOf)).filter((place) => place !== placeOf(chosen[0]));
  const ofAnotherRun = comparable.findLast((group) => group.run !== chosen[0].run);
  const other = offer("other", ["", ...places], ofAnotherRun ? placeOf(ofAnotherRun) : (places[0] ?? ""));
  const others = comparable.filter((group) => placeOf(group) === other);
  view.otherOf = pairing(chosen, others);
  return chosen;
}

const FILTERS = {
  any: () => true,
  right: (episode) => episode.outcome === "right",
  wrong: (episode) => episode.outcome === "wrong" || episode.outcome === "truncated",
  truncated: (episode) => Boolean(episode.record.truncated),
  failed: (episode) => episode.outcome === "failed",
  "rewards differ": (_, group) =>
    unique(group.episodes.map(({ record }) => record.reward).filter(Number.isFinite)).length > 1,
  "right more often": (_, group) => group.accuracy > view.otherOf(group)?.accuracy,
  "right less often": (_, group) => group.accuracy < view.otherOf(group)?.accuracy,
};

// A system prompt and worked examples are not searched: all episodes would match.
function holdsPattern({ prompt, played, record }) {
  const messages = [...prompt.slice(-1), ...played, ...(record.earlier_contexts ?? []).flat()];
  const texts = [record.error, ...messages.map((message) => message.content)];
  return texts.some((text) => view.pattern.test(asText(text ?? "")));
}

function update() {
  const chosen = chooseGroups();
  const filters = Object.keys(FILTERS).filter((name) => $("other").value || !name.endsWith("often"));
  const filter = FILTERS[offer("outcome", filters)];
  const literal = $("search").value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  view.pattern = literal && new RegExp(`(${literal})`, "i");
  const passing = (group) =>
    group.episodes.filter((episode) => filter(episode, group) && (!literal || holdsPattern(episode)));
  const matching = new Set(chosen.flatMap(passing));
  view.matches = (episode) => matching.has(episode);
  view.groups = chosen.filter((group) => group.episodes.some(view.matches));

  const all = chosen.flatMap((group) => group.episodes);
  const share = matching.size < all.length ? `${matching.size.toLocaleString("en")} of ` : "";
  $("count").textContent = `${share}${counted(all.length, "episode")}, in ${counted(view.groups.length, "group")}`;
  const isExcerpt = chosen.some(({ lead }) => lead.record.file === "samples.jsonl" && lead.outcome !== "ungraded");
  $("notes").textContent = [...notes, ...(isExcerpt ? ["The run kept only a few of these episodes."] : [])].join(" ");
  view.buttons = [];
  $("list").replaceChildren();
  listUpTo(LIST_LENGTH);
  const isOpenTask = (group) => group.set === view.group?.set && group.number === view.group.number;
  showGroup(view.groups.find((group) => group === view.group) ?? view.groups.find(isOpenTask) ?? view.groups[0]);
}

function choose(id, value) {
  $(id).value = value;
  view.touched.add(id);
  update();
}

const offeredSteps = () => [...$("step").options].map((option) => Number(option.value)).filter(Number.isFinite);

function goToStep(step) {
  if (groups.length) choose("step", nearest(offeredSteps(), step));
}

function moveStep(by) {
  const step = offeredSteps()[$("step").selectedIndex + by];
  if (step !== undefined) choose("step", step);
}

function moveGroup(by) {
  showGroup(view.groups[view.groups.indexOf(view.group) + by] ?? view.group);
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const arrow = $("list").contains(event.target) && event.key;
  if (event.target === $("search")) {
    if (event.key !== "Enter") return;
    $("search").blur();
  } else if (event.key === "j" || arrow === "ArrowDown") moveGroup(1);
  else if (event.key === "k" || arrow === "ArrowUp") moveGroup(-1);
  else if (event.key === "l") moveStep(1);
  else if (event.key === "h") moveStep(-1);
  else if (event.key === "/") $("search").select();
  else return;
  event.preventDefault();
  $("episodes").scrollIntoView();
}

const groups = readGroups();
const view = { touched: new Set() }; // what the controls have chosen, and which of them the reader has set
showRuns();
if (groups.length) {
  $("controls").oninput = (event) => choose(event.target.id, event.target.value);
  $("list").onscroll = ({ target: list }) => {
    if (list.scrollTop + 2 * list.clientHeight > list.scrollHeight) listUpTo(view.buttons.length + LIST_LENGTH);
  };
  document.onkeydown = onKey;
  update();
} else {
  $("episodes").replaceWith(element("p.quiet", "These runs have kept no episodes."));
}
