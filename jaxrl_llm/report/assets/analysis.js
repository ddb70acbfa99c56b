// A run's findings and their evidence, from report/analysis/. A share is [mean, the number of groups or prompts].

const percent = (share) => `${Math.round(100 * share)}%`;
const signed = (value) => (value > 0 ? "+" : "") + score(value);
const heading = (title, about) => el("h3", {}, title, " ", note(about));
const row = (name, ...cells) => [el("th", { scope: "row" }, name), cells.map((cell) => el("td", {}, cell))];

function meter(share, label = percent(share)) {
  const fill = el("span");
  fill.style.width = percent(share);
  return [el("span", { class: "meter", "aria-hidden": true }, fill), label];
}

const ofGroups = ([mean, size]) => (size ? [meter(mean), " ", note(`in ${counted(size, "group")}`)] : note("no such pairs"));

/** A cell for each stretch of steps. `place` takes a value to between 0 and 1. */
function strip(values, title, place = (value) => value) {
  const shown = values.flatMap((value, n) => (value === null ? [] : title(value, n)));
  return el("span", { class: "strip", role: "img", "aria-label": shown.join("; ") }, values.map((value, n) => {
    const cell = el("span", value === null ? {} : { class: "tried", title: title(value, n) });
    if (value !== null) cell.style.setProperty("--share", percent(place(value)));
    return cell;
  }));
}

const examplePair = (example, title) => example && el("div", { class: "examples" },
  el("p", { class: "note" }, `${title}, in step ${whole(example.step)}`), groupCard(example));

/** The first rows, and a button for more. */
function longTable(heads, items, cells, count = 12) {
  const [shown, more] = [table(heads, []), el("button", { type: "button" })];
  const add = (count) => {
    const from = shown.tBodies[0].rows.length;
    shown.tBodies[0].append(...items.slice(from, from + count).map((item) => el("tr", {}, cells(item))));
    [more.hidden, more.textContent] = [from + count >= items.length, `Show more (${whole(items.length - from - count)} left)`];
  };
  more.onclick = () => add(100);
  add(count);
  return [shown, more];
}

function searchLink(query, ...content) {
  const link = el("a", { href: "#search" }, content);
  link.onclick = () => {
    [find("#search input").value, find("#search-in").value] = [query, "text"];
    find("#search input").oninput();
  };
  return link;
}

function promptsCard(name, { prompts: { meaning, bins, lists, traits, slices }, groups }) {
  const titles = { suspect: "Suspect labels", never: "Never solved", sometimes: meaning ? "Sometimes solved" : "All", always: "Always solved" };
  const [kinds, searchable, body] = [Object.keys(lists), new Set(groups.map((group) => group.row)), el("div")];
  const values = kinds.flatMap((kind) => lists[kind].shown.flatMap(({ cells }) => cells)).filter((value) => value !== null);
  const [low, high] = meaning ? [0, 1] : [Math.min(...values), Math.max(...values)];
  const [amount, measure] = meaning ? [percent, "Solved"] : [score, "Reward"];
  const cell = (value, n) => `step ${[...new Set(bins[n])].map(whole).join("–")}: ${amount(value)}`;
  const show = (n) => {
    const { size, shown } = lists[kinds[n]];
    const head = (key, title) => shown.some((prompt) => prompt[key]) && title;
    const heads = ["Row", "Prompt", head("gold", "Label"), head("usual", "Usual answer"), `Steps ${whole(bins[0][0])} to ${whole(bins.at(-1)[1])}`, measure];
    body.replaceChildren(...longTable(heads, shown, (prompt) => row(
      prompt.row !== null && (searchable.has(prompt.row) ? searchLink(`${ROW_TAGS[name]}=${prompt.row}`, `${prompt.row}`) : `${prompt.row}`),
      el("p", { class: "text" }, prompt.text), prompt.gold, el("b", { class: "bad" }, prompt.usual),
      strip(prompt.cells, cell, (value) => (value - low) / (high - low || 1)), [amount(prompt.mean), note(` ${meaning ? "of" : "over"} ${whole(prompt.tries)} tries`)])),
    note(size > shown.length && ` ${shown.length} of ${whole(size)} are listed, evenly spaced.`));
  };
  const mean = (value) => (value === null ? note("none") : meaning ? meter(value) : score(value));
  return [
    kinds.length && el("div", { class: "card by-prompt" },
      el("div", { class: "toolbar" }, picker("Prompts", kinds.map((kind) => `${titles[kind]} ${whole(lists[kind].size)}`), 0, show),
        note(meaning ? `Solved means that ${meaning}. ` : "No reward says right or wrong, so this shows the reward. ",
          strip([0, 0.5, 1], percent), ` ${amount(low)} to ${amount(high)}`)),
      body,
      traits.map(({ trait, unsolved: [share, size] }) =>
        el("p", {}, el("b", {}, "A hard kind: "), `${percent(share)} of the ${whole(size)} prompts ${trait} end mostly unsolved.`))),
    el("div", { class: "cards" }, slices.map(({ column, values }) => el("div", { class: "card" },
      table([`By ${column}`, "Prompts", `${measure} at first`, "At last", "Tokens"], values.map(({ value, prompts, early, late, tokens }) =>
        row(searchLink(`${column}=${value}`, value), whole(prompts), mean(early), mean(late), whole(tokens))))))),
  ];
}

function lengthCards({ length: { all, alike, rewards, example }, truncation }) {
  const most = Math.max(...[...all, ...alike].map(Math.abs)) || 1;
  const bar = (value) => {
    const fill = el("span", { class: value < 0 ? "below" : "above" });
    fill.style.width = percent(Math.abs(value) / most / 2);
    return value === null ? note("none") : [el("span", { class: "meter diverging", "aria-hidden": true }, fill), signed(Number(value.toFixed(3)))];
  };
  return [
    el("div", { class: "cards" },
      el("div", { class: "card" }, heading("Reward by length", "above that of the rest of the group"),
        table(["In its group", "Against all", "Against those alike"],
          ["Shortest", "Shorter", "Middle", "Longer", "Longest"].map((name, n) => row(name, bar(all[n]), bar(alike[n]))))),
      el("div", { class: "card" }, heading("How often the longer one wins", "where their rewards differ"),
        table(["Reward", "Of any two", "Of two alike"], rewards.map(({ name, all, alike }) => row(name, ofGroups(all), ofGroups(alike)))),
        el("p", { class: "note" }, "Two completions are alike if both are right or both wrong, and both finished or both cut off."),
        el("p", {}, el("b", {}, "Cut off: "), `${percent(truncation.early)} of completions at first, and ${percent(truncation.late)} at last.`,
          truncation.wins[1] && ` A finished one beats a cut-off one ${percent(truncation.wins[0])} of the time, in ${counted(truncation.wins[1], "group")}.`))),
    examplePair(example, "A longer completion that was paid more"),
  ];
}

function phrasesCards({ phrases }) {
  const cells = ({ phrase, early, late, curve, examples, paid_by, is_asked }) => row(
    [searchLink(phrase, phrase), paid_by !== undefined && el("div", { class: is_asked ? "note" : "note bad" }, `paid by ${paid_by}`, is_asked && ", as prompts ask")],
    `${percent(early)} → ${percent(late)}`, strip(curve, percent),
    examples.map(([before, found, after]) => el("p", { class: "text" }, before, el("mark", {}, found), after)));
  return phrases.length && [
    el("div", { class: "card" }, table(["Phrase", "Completions", "Over the run", "Latest examples"], phrases.map(cells))),
    phrases.map(({ phrase, example }) => examplePair(example, `With “${phrase}” and without`)),
  ];
}

const disagreementCard = ({ disagreement }) => disagreement.length && el("div", { class: "card" },
  table(["Rewards", "They rank two completions in opposite orders"], disagreement.map(({ names, share, example }) =>
    row(names.join(" and "), [ofGroups(share), example && el("details", {}, el("summary", {}, "Example"), examplePair(example, "Two that they disagree on"))]))));

const ROW_TAGS = { training: "row", evaluation: "eval_row" };

function showSearch({ sets }) {
  const all = Object.entries(sets).flatMap(([name, { groups }]) => groups.flatMap(({ replies, columns, ...group }) => {
    const tags = Object.entries({ ...columns, [ROW_TAGS[name]]: group.row, step: group.step, set: name }).map((tag) => tag.join("=").toLowerCase());
    return replies.map((reply) => ({ ...group, ...reply, tags, isEval: name === "evaluation" }));
  }));
  const [input, field, order] = ["input", "#search-in", "#search-order"].map((selector) => find(`#search ${selector}`));
  input.oninput = field.onchange = order.onchange = () => {
    const [query, [key, sign]] = [input.value.toLowerCase(), order.value.split(" ")];
    const pattern = new RegExp(`(${input.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
    const found = all.filter((item) => item.tags.includes(query) || pattern.test(item[field.value]));
    found.sort((a, b) => (a[key] === null) - (b[key] === null) || sign * (a[key] - b[key]));
    const text = (item, name) => el("p", { class: "text" }, query && name === field.value
      ? item[name].split(pattern).map((part, n) => (n % 2 ? el("mark", {}, part) : part)) : item[name]);
    const parts = ({ rewards }) => Object.entries(rewards).map(([name, value]) => `${name} ${score(value)}`);
    find("#search .card").replaceChildren(el("p", { class: "note", role: "status" }, `${whole(found.length)} of the ${counted(all.length, "completion")} in this page`),
      ...longTable(["Step", "Prompt", "Completion", "Reward", "Advantage", "Tokens"], found, (item) => row(
        [whole(item.step), item.isEval && note(" eval")], [text(item, "prompt"), item.gold && note(`label ${item.gold}`)],
        [text(item, "text"), parts(item).length > 1 && note(parts(item).join(" · "))],
        score(item.reward), !item.isEval && signed(item.advantage), [item.truncated && "cut at ", whole(item.tokens)])));
  };
  input.oninput();
}

function showAnalysis(run) {
  const fill = (id, content) => {
    find(`#${id} > :last-child`).replaceChildren(el("div", {}, content));
    find(`#${id}`).hidden = !content;
  };
  const [names, { training }, body] = [Object.keys(run.sets), run.sets, el("div")];
  const sets = names.length && picker("Set", names.map((name) => name[0].toUpperCase() + name.slice(1)), 0,
    (n) => body.replaceChildren(el("div", {}, promptsCard(names[n], run.sets[names[n]]))));
  find("#prompts .sets").replaceChildren(names.length > 1 ? sets : "");
  fill("prompts", names.length && body);
  fill("length", training && lengthCards(run));
  fill("phrases", training && phrasesCards(run));
  fill("disagreement", training && disagreementCard(run));
  find("#search").hidden = !names.length;
  showSearch(run);
}

/** `pick(run)` makes the page show that run's evidence. */
function showFindings(runs, pick) {
  const items = runs.filter((run) => run.sets.training).flatMap((run) => {
    const { episodes, steps, of } = run.sets.training.read;
    const name = () => several && [swatch(run.colour), `${run.name}: `];
    const read = `${counted(episodes, "completion")} from ${steps < of ? `${whole(steps)} of ` : ""}${counted(of, "step")}`;
    if (!run.findings.length) return el("li", { class: "card quiet" }, name(), el("b", {}, "No fault stands out "), `in ${read}.`);
    return run.findings.map(({ title, text, evidence }) => {
      const link = el("a", { href: `#${evidence}` }, "See the evidence");
      link.onclick = () => pick(run);
      return el("li", { class: "card finding" }, el("h3", {}, name(), title), el("p", {}, text, " ", link), note(`Based on ${read}.`));
    });
  });
  find("#findings ul").append(...items);
  find("#findings").hidden = !items.length;
}
