// From episodes to groups, and what can be asked of them. parts.py says what an episode holds.

function readGroups() {
  const all = JSON.parse($("records").textContent);
  const byGroup = Map.groupBy(all, ({ run, set, step, identity }) => JSON.stringify([run, set, step, identity]));
  const groups = [...byGroup.values()].map((episodes) => {
    const lead = episodes.find((episode) => episode.contexts[0].question.length) ?? episodes[0];
    const { run, set, step, identity } = lead;
    const title = lead.contexts[0].question.length ? lead.contexts[0].question : lead.row;
    const question = title.map(([, , text]) => text).join("");
    const heldOut = lead.split === "eval";
    const isHalfWritten = heldOut && runs[run].halfWritten.includes(step);
    const reward = mean(episodes.map((episode) => episode.reward).filter(Number.isFinite));
    const decided = episodes.filter((episode) => episode.outcome !== "undecided");
    const accuracy = mean(decided.map((episode) => Number(episode.outcome === "right"))); // NaN compares to nothing
    return { run, set, step, identity, heldOut, isHalfWritten, episodes, lead, question, reward, accuracy };
  });
  return groups.sort((a, b) => b.heldOut - a.heldOut || inTime(a, b) || a.lead.group - b.lead.group);
}

// Negative if `one` is earlier: its run comes first on the command line, or else its step is lower.
const inTime = (one, other) => one.run - other.run || one.step - other.step;

const placeOf = (group) => `${runs.length > 1 ? `${runs[group.run].name}, ` : ""}step ${group.step}`;
const withState = (text, group) => (group.isHalfWritten ? `${text} (half written)` : text);

// As `mentions` in parts.py. A preamble is not searched: all episodes would match.
const searched = (context) => [...context.question, ...context.played];
const anyHas = (parts, pattern) => parts.some(([, , text]) => pattern.test(text));
const mentions = (episode, pattern) => anyHas([...episode.contexts.flatMap(searched), ...episode.ending], pattern);

function patternOf(search) {
  const literal = search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return literal && new RegExp(`(${literal})`, "iu");
}

// Of each set of each run, the earliest group that has the pattern.
function firstUses(groups, pattern) {
  const bySet = Map.groupBy(groups, (group) => `${group.run} ${group.set}`);
  const hasIt = (group) => group.episodes.some((episode) => mentions(episode, pattern));
  return [...bySet.values()].flatMap((own) => own.find(hasIt) ?? []).sort((a, b) => a.step - b.step);
}
