// The reader's choices, which the URL's fragment holds, and the controls and keys that make them.
// The page starts at the end of this file.

let choices = {}; // text by the id of a control; and `problem` and `at`, the open group's identity and step
let lastGesture;

// A page that was written for a phrase opens on its first use.
function openingChoices() {
  if (!phrase) return {};
  const [first] = firstUses(groups, patternOf(phrase));
  return first ? { run: runs[first.run].name, set: first.set, step: "all", search: phrase } : {};
}

function followUrl() {
  const inUrl = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  choices = location.hash ? inUrl : openingChoices();
  lastGesture = undefined;
  show(choices);
}

// A gesture that goes on, as typing does, makes one entry of the history.
function writeUrl(gesture) {
  const fragment = `#${new URLSearchParams(choices)}`;
  if (fragment === location.hash) return;
  if (gesture && gesture === lastGesture) history.replaceState(null, "", fragment);
  else history.pushState(null, "", fragment);
  lastGesture = gesture;
}

const choiceOf = (group) => ({ problem: group.identity, at: String(group.step) });

// The open problem stays open, except that a search of all steps opens its first match.
function choose(changes, gesture) {
  choices = { ...choices, ...(view.group && choiceOf(view.group)), ...changes };
  if (choices.step === "all" && choices.search) {
    delete choices.problem;
    delete choices.at;
  }
  show(choices);
  writeUrl(gesture);
}

function openGroup(group, gesture) {
  choices = { ...choices, ...choiceOf(group) };
  showGroup(group);
  writeUrl(gesture);
}

const offeredSteps = () => [...$("step").options].map((option) => Number(option.value)).filter(Number.isFinite);

function goToStep(step) {
  if (groups.length) choose({ step: String(nearest(offeredSteps(), step)) });
}

function moveStep(by) {
  const step = offeredSteps()[$("step").selectedIndex + by];
  if (step !== undefined) choose({ step: String(step) });
}

function moveGroup(by) {
  const group = view.groups[view.groups.indexOf(view.group) + by];
  if (group) openGroup(group, "walking");
}

function onKey(event) {
  if (hasModifier(event)) return;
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

showRuns();
if (groups.length) {
  $("controls").oninput = ({ target }) => choose({ [target.id]: target.value }, target === $("search") && "typing");
  $("search").onblur = () => (lastGesture = undefined);
  $("list").onscroll = ({ target: list }) => {
    if (list.scrollTop + 2 * list.clientHeight > list.scrollHeight) listUpTo(list.childElementCount + LIST_LENGTH);
  };
  document.onkeydown = onKey;
  window.onpopstate = followUrl;
  followUrl();
} else {
  const lack = phrase ? "No episode has the phrase." : "These runs have kept no episodes.";
  $("episodes").replaceWith(element("p.quiet", [...notes, lack].join(" ")));
}
