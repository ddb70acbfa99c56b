// The page's sections, from the JSON that report/page.py embeds.

const find = (selector) => document.querySelector(selector);
const { written, runs } = JSON.parse(find("#data").textContent);
const several = runs.length > 1;
runs.forEach((run, n) => {
  run.colour = n < 8 ? `var(--c${n})` : `hsl(${(n * 137.5) % 360} 55% 52%)`;
  run.isShown = true;
  [run.curves, run.config] = [run.curves, run.config].map((object) => new Map(Object.entries(object)));
});

// The overview shows the first six that a run has.
const LEADING = {
  online: ["reward/mean", "entropy", "rollout/length", "kl", "reward/tied_groups", "grad_norm", "loss"],
  offline: ["loss", "accuracy", "margin", "kl", "chosen_reward", "rejected_reward", "grad_norm", "entropy", "learning_rate"],
};
// The rest, in this order: rewards, the update, rollouts, evaluation, then speed and counts.
const TOPICS = [/^reward\//, /^(?!(rollout|eval|time|perf|sync|data)\/|total_tokens$)/, /^rollout\//, /^eval\//, /^/];
const TRAINING_NAMES = new Map(Object.entries({
  "eval/reward": "reward/mean", "eval/length": "rollout/length", "eval/truncated": "rollout/truncated", "eval/missing": "reward/missing",
}));
const PART_COLOURS = { data: 4, rollout: 5, reward: 6, train: 2, other: 7, eval: 3 };

function showRuns() {
  find("h1").textContent = several ? `${runs.length} runs` : runs[0].name;
  find("footer").textContent = `Written by jaxrl_llm on ${new Date(written).toLocaleString()}.`;
  for (const run of runs) {
    const [method, loss, model, steps] = ["method", "loss.type", "model.name", "steps"].map((key) => run.config.get(key));
    const what = method === "online" || method === loss ? loss : `${method} (${loss})`;
    const box = el("input", { type: "checkbox", checked: "" });
    box.onchange = () => { run.isShown = box.checked; redraw(); };
    find("#runs").append(el("li", {}, several && el("label", { colour: run.colour }, box, " ", run.name),
      `${what} on ${model} · step ${whole(run.step)} of ${whole(Number(steps))}`));
  }
}

/** Lines by the title of their chart. An evaluation shares the chart of the same measure in training. */
function linesByChart() {
  const names = new Set(runs.flatMap((run) => [...run.curves.keys()]));
  const charts = new Map();
  for (const run of runs) {
    for (const [name, { points, latest }] of run.curves) {
      const twin = name.startsWith("eval/") && (TRAINING_NAMES.get(name) ?? name.slice(5));
      const title = names.has(twin) ? twin : name;
      const line = { label: several ? run.name + (twin ? " eval" : "") : name, colour: run.colour, isEval: Boolean(twin), latest };
      line.isShown = () => run.isShown;
      line.points = points.map(([first, mean, last = first, low = mean, high = mean, nulls = +(mean === null)]) =>
        ({ first, last, step: (first + last) / 2, mean, low, high, nulls }));
      charts.set(title, [...(charts.get(title) ?? []), line].sort((a, b) => a.isEval - b.isEval));
    }
  }
  return charts;
}

function redraw() {
  for (const figure of document.querySelectorAll("figure")) figure.dispatchEvent(new Event("redraw"));
}

function settings() {
  const shown = runs.filter((run) => run.isShown && run.curves.size);
  const firsts = shown.flatMap((run) => [...run.curves.values()].map(({ points }) => points[0][0]));
  const from = firsts.length ? Math.min(...firsts) : 0;
  return { smooth: find("#smooth").checked, log: find("#log").checked, from, to: Math.max(from + 1, ...shown.map((run) => run.step)) };
}

function showCurves() {
  const charts = linesByChart();
  const figure = (title) => chart(title, charts.get(title), settings);
  const leading = new Set(runs.flatMap((run) =>
    LEADING[run.config.get("method") === "online" ? "online" : "offline"].filter((name) => charts.has(name)).slice(0, 6)));
  if (!leading.size) for (const name of ["eval/reward", "eval/loss"]) if (charts.has(name)) leading.add(name);
  find("#overview .charts").append(...(charts.size ? [...leading].map(figure) : ["No step has been logged yet."]));

  const pointsOf = (lines) => lines.flatMap((line) => line.points);
  const isFlat = (title) => {
    const points = pointsOf(charts.get(title));
    return points.length > 2 && points.every(({ low, high, nulls }) => !nulls && low === points[0].low && high === low);
  };
  const topic = (title) => TOPICS.findIndex((pattern) => pattern.test(title));
  const rest = [...charts.keys()].filter((title) => !leading.has(title)).sort().sort((a, b) => topic(a) - topic(b));
  const [figures, flat] = [new Map(rest.map((title) => [title, figure(title)])), rest.filter(isFlat)];
  for (const [title, item] of figures) find(flat.includes(title) ? "#flat .charts" : "#metrics > .charts").append(item);
  find("#flat .note").textContent = flat.join(", ");
  [find("#metrics").hidden, find("#flat").hidden] = [!rest.length, !flat.length];
  find("#metrics input").oninput = ({ target }) => {
    for (const [title, item] of figures) item.hidden = !title.toLowerCase().includes(target.value.toLowerCase());
    find("#flat").open = target.value !== "";
  };

  const lines = [...charts.values()].flat();
  find("#key").textContent = [
    lines.some((line) => line.isEval) && "Dashed: evaluation",
    pointsOf(lines).some(({ first, last }) => first < last) && "Band: least to greatest",
    pointsOf(lines).some(({ nulls }) => nulls) && "×: not finite",
  ].filter(Boolean).join(" · ");
  find("#smooth").onchange = find("#log").onchange = redraw;
}

function duration(seconds) {
  const [size, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return seconds < 1 ? `${format(seconds * 1000, 3)} ms` : `${format(seconds / size, 3)} ${unit}`;
}

function showTime() {
  const bars = runs.filter((run) => run.time).map(({ name, colour, time }) => {
    const parts = Object.entries(time.parts).map(([part, seconds]) => ({ part, seconds, colour: `var(--c${PART_COLOURS[part]})` }));
    const total = parts.reduce((sum, { seconds }) => sum + seconds, 0);
    const segments = parts.filter(({ seconds }) => seconds > total / 2000).map(({ part, seconds, colour }) => {
      const segment = el("span", { colour, title: part });
      segment.style.flex = seconds / total * 100;
      return segment;
    });
    return el("div", {},
      el("b", {}, several && [swatch(colour), name, " · "], duration(total)),
      note(` · median step ${duration(time.median_step)} · first step, which compiles, ${duration(time.first_step)}`),
      el("div", { class: "bar", "aria-hidden": true }, segments),
      el("ul", { class: "legend" }, parts.map(({ part, seconds, colour }) =>
        el("li", {}, swatch(colour), `${part} `, el("b", {}, `${(100 * seconds / total).toFixed(1)}%`), " ", note(duration(seconds))))));
  });
  find("#time").append(el("div", { class: "card" }, bars));
  find("#time").hidden = !bars.length;
}

const table = (heads, rows) => el("table", {},
  el("thead", {}, el("tr", {}, heads.map((head) => el("th", { scope: "col" }, head)))),
  el("tbody", {}, rows.map((cells) => el("tr", {}, cells))));

/** Radio buttons, since those take arrow keys. */
function picker(name, labels, chosen, pick) {
  const buttons = labels.map((label, n) => {
    const radio = el("input", { type: "radio", name, ...(n === chosen && { checked: "" }) });
    radio.onchange = () => pick(n);
    return el("label", {}, radio, label);
  });
  pick(chosen);
  return el("fieldset", { "aria-label": name }, buttons);
}

function groupCard({ prompt, size, cut_short, replies }) {
  const rows = replies.map(({ text, conversation: turns, ending, error, reward, rewards, advantage, tokens, truncated }, n) => {
    const parts = Object.entries(rewards).map(([name, value]) => `${name} ${score(value)}`);
    const remarks = [ending && (turns || ending !== "answer") && `ending: ${ending}`, ...(parts.length > 1 ? parts : [])].filter(Boolean);
    return [
      el("td", {}, score(reward)),
      el("td", { class: advantage > 0 ? "good" : advantage < 0 ? "bad" : "note" }, advantage > 0 && "+", score(advantage)),
      el("td", {}, turns ? conversation(turns, n === 0) : el("p", { class: "reply" }, text),
        remarks.length && note(remarks.join(" · ")), error && el("p", { class: "reply bad" }, error)),
      el("td", { class: "note" }, truncated && "cut at ", tokens !== null && whole(tokens)),
    ];
  });
  return el("article", { class: "card" }, prompt && el("p", { class: "prompt" }, prompt),
    table(["Reward", "Advantage", "Completion", "Tokens"], rows),
    size > replies.length && note(`${replies.length} of ${size} completions, from the best to the worst. `),
    cut_short && note("The file was not read beyond here, so this group, and its last episode in the file, may be incomplete."));
}

function showCompletions({ completions }) {
  find("#completions").hidden = !completions.length;
  if (!completions.length) return;
  find("#completions .steps").replaceChildren(picker("Step", completions.map(({ step }, n) => (n ? "" : "Step ") + whole(step)), completions.length - 1,
    (n) => find(".groups").replaceChildren(...completions[n].groups.map(groupCard))));
}

/** These sections are about one run at a time. */
function showRollouts() {
  const sampled = runs.filter((run) => Object.keys(run.sets).length);
  const radios = picker("Run", sampled.map((run) => [swatch(run.colour), run.name]), 0, (n) => {
    showAnalysis(sampled[n] ?? runs[0]);
    showCompletions(sampled[n] ?? runs[0]);
    for (const link of find("nav").children) link.hidden = find(link.hash).hidden;
  });
  find("#run-picker").append(radios);
  find("#run-picker").hidden = !(several && sampled.length);
  showFindings(sampled, (run) => radios.elements[sampled.indexOf(run)].click());
}

function showConfig() {
  const keys = [...new Set(runs.flatMap((run) => [...run.config.keys()]))].sort();
  const differs = (key) => runs.some((run) => run.config.get(key) !== runs[0].config.get(key));
  const card = (heads, shown, columns) => el("div", { class: "card" }, table(["Key", ...heads], shown.map((key) =>
    [el("th", { scope: "row" }, key), columns.map((run) => el("td", {}, run.config.get(key) ?? "not set"))])));
  const [differing, shared] = [keys.filter(differs), keys.filter((key) => !differs(key))];
  if (differing.length) find("#config").append(card(runs.map((run) => [swatch(run.colour), run.name]), differing, runs));
  find("#config").append(el("details", {}, el("summary", {}, `${shared.length} keys${several ? " are the same in every run" : ""}`),
    card(["Value"], shared, runs.slice(0, 1))));
  if (several) find("#overview").after(find("#config")); // what differs explains the curves
}

showRuns();
showCurves();
showTime();
showConfig();
showRollouts();
find("nav").replaceChildren(...[...document.querySelectorAll("section")].flatMap(({ id }) => find(`nav a[href="#${id}"]`) ?? []));
