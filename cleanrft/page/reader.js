// One group, to read.

const MARKS = { right: "✓", wrong: "✗", truncated: "○", failed: "!", undecided: "?", ungraded: "" };
const REASON_LENGTH = 80; // in an episode's heading

function drawParts(parts, pattern) {
  return parts.map(([kind, label, text]) => {
    const pieces = pattern ? text.split(pattern) : [text];
    const box = element("div.text");
    pieces.forEach((piece, place) => box.append(place % 2 ? element("mark", piece) : piece));
    return element(`div.part.${kind}`, element("span.role", label), box);
  });
}

const folded = (title, nodes) => nodes.length > 0 && element("details", element("summary", title), ...nodes);

function drawPrompt({ preamble, question }) {
  return [folded("Start of the prompt", drawParts(preamble)), ...drawParts(question, view.pattern)];
}

// What the episodes of a group have in common, unless the environment draws a problem for each.
const problemOf = ({ contexts: [first], row }) => [first.preamble, first.question, row];

function drawProblem({ contexts, tools, row }) {
  const schemas = folded(counted(tools.length, "tool"), drawParts(tools));
  return [...drawPrompt(contexts[0]), schemas, folded("Row", drawParts(row))];
}

function drawContext(context, place, contexts) {
  const prompt = place > 0 ? drawPrompt(context) : []; // the first stands above
  const nodes = [...prompt, ...drawParts(context.played, view.pattern)];
  if (place === contexts.length - 1) return nodes;
  const fold = folded(`Earlier context ${place + 1}`, nodes);
  if (fold) fold.open = fold.querySelector("mark") !== null;
  return [fold];
}

function heading({ outcome, truncated, reward, rewards, ending }) {
  const parts = Object.entries(rewards ?? {}).map(([name, value]) => `${name} ${rounded(value)}`);
  const reasons = ending.filter(([kind]) => kind !== "traceback").map(([, , text]) => text);
  const shortened = (text) => (text.length > REASON_LENGTH ? `${text.slice(0, REASON_LENGTH)}…` : text);
  return element(
    "summary",
    element("span.verdict", `${MARKS[outcome]} ${outcome}`),
    truncated && outcome !== "truncated" && element("span.verdict.truncated", "truncated"),
    Number.isFinite(reward) && element("b", `reward ${rounded(reward)}`),
    ...reasons.map((text) => element("span.reason", shortened(text))),
    parts.length > 0 && element("span", parts.join(" · ")),
  );
}

function episodeCard(episode, lead, isOpen) {
  const card = element(
    `details.episode.${episode.outcome}`,
    heading(episode),
    ...(same(problemOf(episode), problemOf(lead)) ? [] : drawProblem(episode)),
    ...episode.contexts.flatMap(drawContext),
    ...drawParts(episode.ending, view.pattern),
    folded("Details", drawParts(episode.details)),
  );
  card.open = isOpen;
  return card;
}

function column(group, lead, matches) {
  const reward = element("span.quiet", `mean reward ${rounded(group.reward)}`);
  const isPartial = group.lead.file === "extremes.jsonl";
  const note = isPartial && element("p.quiet", "Of this group, the run kept only the step's best or worst episode.");
  const cards = group.episodes.map((episode) => episodeCard(episode, lead, matches(episode)));
  return element("section", element("h2", withState(placeOf(group), group), " ", reward), note, ...cards);
}

function otherColumn(group) {
  const other = view.others.get(group.identity);
  if (other) return column(other, group.lead, () => true);
  const note = element("p.quiet", "The page does not have this problem there.");
  return element("section", element("h2", $("other").selectedOptions[0].text), note);
}

function drawGroup(group) {
  const own = group.lead.outcome !== "ungraded" && column(group, group.lead, view.matches);
  const columns = view.others.size ? view.earlierFirst(own, otherColumn(group)) : [own];
  $("reader").append(element("div.prompt", ...drawProblem(group.lead)), element("div.columns", ...columns));
  $("reader").scrollTop = 0;
  for (const box of $("reader").querySelectorAll(".text:has(mark)")) reveal(box, box.querySelector("mark"));
  const match = $("reader").querySelector(".prompt mark") ?? (own && own.querySelector(".episode[open] mark"));
  if (match) reveal($("reader"), match);
}
