// One group, to read.

const MARKS = { right: "✓", wrong: "✗", truncated: "○", failed: "!", ungraded: "" };

function part(kind, label, value) {
  const text = element("div.text");
  const pieces = view.pattern ? asText(value).split(view.pattern) : [asText(value)];
  pieces.forEach((piece, place) => text.append(place % 2 ? element("mark", piece) : piece));
  return element(`div.part.${kind}`, element("span.role", label), text);
}

// The first alternative is a thought that the prompt opened. A block that is cut off runs to the end.
const BLOCK = /(^(?:(?!<think>|<tool_call>).)*?<\/think>|<think>.*?(?:<\/think>|$)|<tool_call>.*?(?:<\/tool_call>|$))/s;
const RESULT_TAGS = /^<tool_response>\n?|\n?<\/tool_response>$/g;
const isResult = (message) =>
  message?.role === "tool" || (message?.role === "user" && /^\s*<tool_response>/.test(message.content));

function replyParts(text, isAnswered) {
  const pieces = text.split(BLOCK).map((piece, place) => {
    const block = piece.startsWith("<tool_call>") ? "call" : "thought";
    return { kind: place % 2 ? block : "reply", text: piece.replace(/^\s{1,2}|\s{1,2}$/g, "") };
  });
  const written = pieces.filter((piece) => piece.text);
  // A result follows, so the reply holds a call in some other syntax.
  if (isAnswered && !written.some((piece) => piece.kind === "call")) pieces.at(-1).kind = "call";
  return written.map((piece) => part(piece.kind, piece.kind, piece.text));
}

// A sequence of SFT has its trained tokens between « and ».
function sequenceParts(text) {
  const kinds = ["masked", "trained"];
  return text.split(/«(.*?)»/s).flatMap((piece, at) => (piece ? [part(kinds[at % 2], kinds[at % 2], piece)] : []));
}

function messageParts(messages, isPlayed) {
  return messages.flatMap((message, place) => {
    const text = asText(message.content ?? "");
    if (message.role === "sequence") return sequenceParts(text);
    if (isResult(message)) return [part("result", "result", text.replace(RESULT_TAGS, ""))];
    if (message.role === "user" && isPlayed) return [part("result", "environment", text)];
    if (message.role !== "assistant") return [part("said", message.role, text)];
    const thoughts = message.reasoning_content ? [part("thought", "thought", message.reasoning_content)] : [];
    const calls = (message.tool_calls ?? []).map((call) => part("call", "call", call.function ?? call));
    const parts = [...thoughts, ...replyParts(text, !calls.length && isResult(messages[place + 1])), ...calls];
    return parts.length ? parts : [part("reply", "reply", "")];
  });
}

const folded = (title, parts) => parts.length > 0 && element("details", element("summary", title), ...parts);

function promptParts({ prompt, record }) {
  const schemas = Array.isArray(record.tools) ? record.tools : [];
  const tools = schemas.map((schema) => part("data", "tool", schema.function ?? schema));
  return [
    folded(counted(prompt.length - 1, "earlier message"), messageParts(prompt.slice(0, -1))),
    folded(counted(tools.length, "tool"), tools),
    ...messageParts(prompt.slice(-1)),
    folded("Row", record.row ? [part("data", "row", record.row)] : []),
  ];
}

// In samples.jsonl, `tools` holds counters and not schemas.
function isShownApart(name, value) {
  const names = ["run", "step", "split", "set", "row", "messages", "prompt_messages", "earlier_contexts", "traceback"];
  return names.includes(name) || (name === "tools" && Array.isArray(value));
}

function heading({ outcome, record }) {
  const parts = Object.entries(record.rewards ?? {}).map(([name, value]) => `${name} ${rounded(value)}`);
  return element(
    "summary",
    element("span.verdict", `${MARKS[outcome]} ${outcome}`),
    record.truncated && outcome !== "truncated" && element("span.verdict.truncated", "truncated"),
    Number.isFinite(record.reward) && element("b", `reward ${rounded(record.reward)}`),
    element("span", parts.join(" · ")),
  );
}

function episodeCard(episode, lead, isOpen) {
  const { row, error, traceback, earlier_contexts } = episode.record;
  const others = Object.entries(episode.record).filter(([name, value]) => !isShownApart(name, value));
  const details = others.map(([name, value]) => part("data", name, value));
  const hasOwnPrompt = !same([episode.prompt, row], [lead.prompt, lead.record.row]);
  const card = element(
    `details.episode.${episode.outcome}`,
    heading(episode),
    ...(earlier_contexts ?? []).map((context, place) => folded(`Earlier context ${place + 1}`, messageParts(context))),
    ...(hasOwnPrompt ? promptParts(episode) : []),
    ...messageParts(episode.played, true),
    error && part("error", "error", traceback ?? error),
    folded("Details", details),
  );
  card.open = isOpen;
  return card;
}

function column(group, lead, matches) {
  const title = element("h2", placeOf(group), " ", element("span.quiet", `mean reward ${rounded(group.reward)}`));
  const isPartial = group.lead.record.file === "extremes.jsonl";
  const note = isPartial && element("p.quiet", "Of this group, the run kept only the step's best or worst episode.");
  const cards = group.episodes.map((episode) => episodeCard(episode, lead, matches(episode)));
  return element("section", title, note, ...cards);
}

function drawGroup(group) {
  const other = view.otherOf(group);
  const columns = [];
  if (other) {
    columns.push(column(other, group.lead, () => true));
  } else if ($("other").value) {
    const note = element("p.quiet", "The page does not have this task there.");
    columns.push(element("section", element("h2", $("other").value), note));
  }
  if (group.lead.outcome !== "ungraded") columns.push(column(group, group.lead, view.matches));
  $("reader").append(element("div.prompt", ...promptParts(group.lead)), element("div.columns", ...columns));
  $("reader").scrollTop = 0;
}
