// An episode of several messages, from report/conversation.py.

const score = (value) => (value === null ? "none" : format(value, 3));
const counted = (count, one, many = `${one}s`) => `${whole(count)} ${count === 1 ? one : many}`;
const preview = ({ text, thought }) => (text ?? thought) && el("span", { class: "preview" }, text ?? thought);
const ROLE_COLOURS = new Map([["assistant", 0], ["user", 1], ["tool", 2]]);

function message({ role, answers, thought, text, calls = [], more_calls, reward, unseen }) {
  const remarks = [reward !== undefined && `turn reward ${score(reward)}`, unseen && "unseen by the model"];
  return el("li", { class: unseen ? "message unseen" : "message", colour: `var(--c${ROLE_COLOURS.get(role) ?? 7})` },
    el("div", { class: "speaker" }, el("b", {}, role, answers && ` ${answers}`), note(remarks.filter(Boolean).join(" · "))),
    thought && el("p", { class: "reply thought" }, thought),
    (text || !(thought || calls.length)) && el("p", { class: "reply" }, text),
    calls.map(([title, values]) => el("p", { class: "reply call" }, el("b", {}, `call ${title}`), values && `\n${values}`)),
    more_calls && note(`${counted(more_calls, "more call")} left out`));
}

function thread(items) {
  return el("ul", { class: "thread" }, items.map((item) => {
    if (item.left_out) return el("li", { class: "note" }, `… ${whole(item.left_out)} messages left out …`);
    if (!item.items) return message(item);
    const title = item.shared ? `Branch after ${counted(item.shared, "message")}` : "Branch with its own prompt";
    return el("li", {}, el("details", { class: "branch" },
      el("summary", {}, title, preview(item.items.find(({ role }) => role) ?? {})), thread(item.items)));
  }));
}

function conversation({ turns, calls, branches, branches_shown, items }, isOpen) {
  const counts = [counted(turns, "turn"), calls && counted(calls, "call"),
    branches && counted(branches, "branch", "branches") + (branches_shown < branches ? `, ${branches_shown} shown` : "")];
  return el("details", { class: "conversation", ...(isOpen && { open: "" }) },
    el("summary", {}, counts.filter(Boolean).join(" · "), preview(items.findLast(({ role }) => role === "assistant") ?? {})), thread(items));
}
