// From records to groups of episodes.

function outcomeOf(record) {
  if (record.reward === undefined) return "ungraded"; // a sequence of SFT
  if (!Number.isFinite(record.reward)) return "failed";
  if (record.correct) return "right";
  return record.truncated ? "truncated" : "wrong";
}

// Some records do not say where their prompt ends. It is then taken to end at the first reply that not all episodes
// of the set share, which puts a worked example inside it.
function promptLength(record, shared) {
  const replies = record.messages.flatMap((message, place) => (message.role === "assistant" ? [place] : []));
  return record.prompt_messages ?? replies.find((place) => place >= shared) ?? replies.at(-1) ?? record.messages.length;
}

function readGroups() {
  const records = JSON.parse($("records").textContent);
  for (const record of records) record.messages ??= [{ role: "sequence", content: record.text }];
  const heldOutName = (set) => (!set || set === "default" ? "held-out" : `held-out: ${set}`);
  const setOf = (record) => (record.split === "eval" ? heldOutName(record.set) : String(record.split));
  const groups = [];
  for (const own of Map.groupBy(records, (record) => `${record.run} ${setOf(record)}`).values()) {
    const unmarked = own.filter((record) => record.prompt_messages === undefined && record.messages.length);
    const varies = (message, place) => unmarked.some((record) => record.messages[place]?.content !== message.content);
    const shared = unmarked[0]?.messages.findIndex(varies);
    for (const members of Map.groupBy(own, (record) => `${record.step} ${record.group}`).values()) {
      const episodes = members.map((record) => {
        const end = promptLength(record, shared);
        return {
          record,
          outcome: outcomeOf(record),
          prompt: record.messages.slice(0, end),
          played: record.messages.slice(end),
        };
      });
      const lead = episodes.find((episode) => episode.prompt.length) ?? episodes[0];
      const { run, step, group, row, split } = lead.record;
      const question = asText(lead.prompt.at(-1)?.content ?? row ?? "");
      const reward = mean(members.map((record) => record.reward).filter(Number.isFinite));
      const accuracy = mean(members.map((record) => Number(record.correct)));
      groups.push({
        run,
        step,
        row,
        number: group,
        set: setOf(lead.record),
        heldOut: split === "eval",
        episodes,
        lead,
        question,
        reward,
        accuracy,
      });
    }
  }
  return groups.sort((a, b) => b.heldOut - a.heldOut || a.run - b.run || a.step - b.step || a.number - b.number);
}

const placeOf = (group) => `${runs.length > 1 ? `${runs[group.run].name}, ` : ""}step ${group.step}`;

// Gives the function that finds a group's task among `others`. Two runs may number their tasks differently.
function pairing(own, others) {
  let taskOf = (group) => `${group.number} ${group.question}`;
  if (own[0]?.run === others[0]?.run) taskOf = (group) => group.number;
  else if ([...own, ...others].every((group) => group.row)) taskOf = (group) => group.row;
  const byTask = new Map(others.map((group) => [taskOf(group), group]));
  return (group) => byTask.get(taskOf(group));
}
