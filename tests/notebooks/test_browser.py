"""report.html in the Chromium on PATH."""

import math

import pytest
from playwright.sync_api import expect

from jaxrl_llm import cli
from tests.report.runs import agent_lines, calling, episode, said, simulated, write_run

HOSTILE = "</script><!--<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'> &lt; $data \u2028 🙂"
STEPS = [{"step": 0, "eval/reward": 0.125, "time/eval": 2}] + [
    {"step": n, "grad_norm": n * n, "reward/mean": n / 4, "loss": 1 / n, "time/step": 2, "time/train": 1.5}
    for n in range(1, 5)
]


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of some runs. The test fails if the page logs anything, throws, or asks for another file."""
    page, output, problems = browser.new_page(viewport={"width": 1200, "height": 900}), tmp_path / "report.html", []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url == output.as_uri() or problems.append(request.url))

    def show(*runs):
        assert cli.main(["report", *map(str, runs), f"--output={output}"]) == 0
        page.goto(output.as_uri())
        page.wait_for_function("() => [...document.querySelectorAll('#overview svg')].every((svg) => svg.firstChild)")
        return page

    yield show
    broken = page.locator("[d*=NaN], [d*=Infinity], [y*=NaN]").count()
    page.close()
    assert not problems and not broken


def chart(page, title):
    return page.locator("figure").filter(has=page.get_by_text(title, exact=True))


def titles(page, section):
    return page.locator(f"{section} figcaption > :first-child").all_text_contents()


def test_what_users_and_models_wrote_stays_text(show, tmp_path):
    name = "<img src=x onerror=hacked=1><!--&amp;"
    metrics = [line | {HOSTILE: n, "__proto__": n, "constructor": n} for n, line in enumerate(STEPS)]
    prompt = [{"role": "user", "content": HOSTILE}]
    episodes = [
        episode(prompt=prompt, completion=HOSTILE, rewards={HOSTILE: 1, "b": None}),
        episode(prompt=prompt, completion="\ud83d"),
    ]
    runs = write_run(tmp_path / name, metrics, {1: episodes}, note=HOSTILE), write_run(tmp_path / "plain", STEPS)
    page = show(*runs)
    assert page.locator(".reply").all_text_contents() == [HOSTILE, "?"]
    assert page.locator(".prompt").text_content() == f"user: {HOSTILE}"
    assert {HOSTILE, "__proto__", "constructor"} <= set(titles(page, "#metrics"))
    assert page.title() == f"{name}, plain" and page.locator("#runs label").first.text_content().strip() == name
    assert HOSTILE in page.locator("#config td").first.text_content()
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_the_policy_stops_markup_that_got_in_anyway(browser, tmp_path):
    run = write_run(tmp_path / "run", STEPS)
    assert cli.main(["report", str(run)]) == 0
    (run / "other.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9"/>')
    text = (run / "report.html").read_text().replace("<main>", "<main><script>hacked = 1</script><img src=other.svg>")
    page, seen = browser.new_page(), []
    for variant in (text, text.replace("Content-Security-Policy", "none")):
        (run / "report.html").write_text(variant)
        page.goto((run / "report.html").as_uri())
        seen.append(page.evaluate("[window.hacked, document.images[0].naturalWidth]"))
    assert seen == [[None, 0], [1, 9]]


def test_curves_time_and_values_by_mouse_and_keyboard(show, tmp_path):
    page = show(write_run(tmp_path / "run", STEPS))
    assert titles(page, "#overview") == ["reward/mean", "grad_norm", "loss"]
    assert sorted(titles(page, "#metrics")) == ["time/eval", "time/step", "time/train"]
    assert page.locator(".legend li").all_text_contents() == ["train 60.0% 6 s", "other 20.0% 2 s", "eval 20.0% 2 s"]

    norm = chart(page, "grad_norm")
    points = [point.split(",") for point in norm.locator(".line").get_attribute("d")[1:].split()]
    heights = [float(points[0][1]) - float(y) for _, y in points]
    assert [height / heights[-1] for height in heights] == pytest.approx([0, 3 / 15, 8 / 15, 1], abs=0.01)
    norm.locator("svg").hover(position={"x": float(points[2][0]) + 5, "y": 50})
    expect(norm.locator(".tip")).to_have_text("grad_norm 9 step 3")

    page.get_by_label("Log scale").press("Space")
    assert norm.locator("text[text-anchor=end]").all_text_contents() == ["1", "10", "100"]
    for key, text in [
        ("Tab", "mean 1 step 4"),
        ("ArrowLeft", "mean 0.75 step 3"),
        ("Home", "eval/reward 0.125 step 0"),
    ]:
        page.keyboard.press(key)
        expect(chart(page, "reward/mean").locator(".tip")).to_contain_text(text)

    page.get_by_role("searchbox", name="Filter").fill("TRAIN")
    assert page.locator("#metrics figure:visible figcaption > :first-child").all_text_contents() == ["time/train"]


def test_completions_by_step(show, tmp_path):
    early = [episode(reward=0, advantage=-0.5, completion="5", finish_reason="length"), episode(advantage=0.5)]
    page = show(write_run(tmp_path / "run", STEPS, {1: early, 4: [episode(reward=None, advantage=None)]}))
    cells = page.locator(".groups td")
    assert cells.all_text_contents() == ["none", "none", "4", "2"]
    page.locator("#completions").get_by_role("radio", checked=True).press("ArrowLeft")
    assert cells.all_text_contents() == ["1", "+0.5", "4", "2", "0", "-0.5", "5", "cut at 2"]


def test_runs_are_overlaid_with_the_keys_that_differ(show, tmp_path):
    page = show(write_run(tmp_path / "a", STEPS, seed=0), write_run(tmp_path / "b", STEPS[:3], seed=1, extra="x"))
    assert page.locator("#config > .card tbody :is(th, td)").all_text_contents() == [
        *("extra", "not set", "x"),
        *("seed", "0", "1"),
    ]
    lines = chart(page, "loss").locator(".line")
    first, second = lines.evaluate_all("(lines) => lines.map((line) => getComputedStyle(line).stroke)")
    assert first != second
    page.get_by_role("checkbox", name="a", exact=True).uncheck()
    expect(lines).to_have_css("stroke", second)
    page.get_by_role("checkbox", name="b", exact=True).uncheck()
    expect(lines).to_have_count(0)


def test_a_long_run_is_small_and_shows_its_one_spike_and_its_one_null(show, tmp_path):
    steps = [{"step": n, "grad_norm": 1 + math.sin(n) / 2, "loss": 1 / n} for n in range(1, 100_001)]
    steps[61_234]["grad_norm"], steps[70_000]["loss"] = 900, None
    page = show(write_run(tmp_path / "run", steps, method="sft"))
    assert (tmp_path / "report.html").stat().st_size < 80_000 and titles(page, "#overview") == ["loss", "grad_norm"]
    norm, loss = chart(page, "grad_norm"), chart(page, "loss")
    assert norm.locator(".band").bounding_box()["height"] > 100 > 10 > norm.locator(".line").bounding_box()["height"]
    assert loss.locator(".null").get_attribute("d").count("M") == 1
    before = norm.locator(".band").get_attribute("d"), norm.locator(".line").get_attribute("d")
    page.get_by_label("Smooth").check()
    assert (
        norm.locator(".band").get_attribute("d") == before[0] and norm.locator(".line").get_attribute("d") != before[1]
    )


def test_runs_with_little_to_show(show, tmp_path):
    expect(show(write_run(tmp_path / "empty")).locator("#overview")).to_contain_text("No step has been logged yet")
    page = show(write_run(tmp_path / "one", [{"step": 1, "loss": 0.0, "grad_norm": None, "entropy": -1e-320}]))
    expect(chart(page, "loss").locator(".dots")).to_be_visible()
    expect(chart(page, "grad_norm").locator("figcaption")).to_contain_text("not finite")
    assert page.locator("nav a:visible").all_text_contents() == ["Config"]


def test_a_phone_in_the_dark_needs_no_sideways_scrolling(show, tmp_path):
    wide = [line | {"m" * 200: line["step"]} for line in STEPS]
    page = show(*(write_run(tmp_path / (x * 90), wide, {1: [episode(completion=x * 900)]}, key=x * 300) for x in "ab"))
    background = "getComputedStyle(document.body).backgroundColor.match(/\\d+/g).map(Number)"
    assert min(page.evaluate(background)) > 200
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 340, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 340", timeout=5000)
    assert max(page.evaluate(background)) < 50


def test_an_episode_is_a_conversation_with_its_calls_and_branches(show, tmp_path):
    page = show(write_run(tmp_path / "run", STEPS, {1: agent_lines()}))
    best, game, crashed = page.locator(".groups tbody tr").all()

    def visible(row):
        return row.locator(":is(.speaker > *, .reply):visible").all_inner_texts()

    assert best.locator("summary:visible").all_inner_texts() == [
        "4 turns · 2 calls · 2 branches",
        "Branch with its own prompt\nYou check sums.",
        "Branch after 5 messages\nIt is 1451.",
    ]
    start = ["assistant", "Two parts.", "I will do both.", 'call #1 multiply\nx: 17\ny: "23"']
    start += ["call #2 python\ncode:\nn = 2 ** 10\nprint(n)", "tool #2 python", "1024", "tool #1 multiply", "391"]
    assert visible(best) == [*start, "assistant", "It is 1415."]
    best.get_by_text("Branch after").press("Enter")
    assert visible(best) == [*start, "assistant", "It is 1451.", "assistant", "It is 1415."]

    assert visible(game) == [] and game.locator("summary").inner_text() == "2 turns\n1410"
    game.locator("summary").click()
    assert visible(game) == [
        *("assistant", "turn reward 0", "1400", "user", "Higher."),
        *("assistant", "turn reward 0.25", "1410", "user", "unseen by the model", "Close."),
    ]
    assert visible(crashed) == ["KeyError: 'x'"]
    assert page.get_by_text("ending:").all_inner_texts() == ["ending: answer", "ending: turns", "ending: crash"]
    page.set_viewport_size({"width": 340, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 340", timeout=5000)


def test_every_part_of_a_conversation_stays_text(show, tmp_path):
    turns = [calling(f"<think>{HOSTILE}</think>{HOSTILE}", a=(HOSTILE, {HOSTILE: 1})), said(HOSTILE, HOSTILE)]
    shared = {"episode": 0, "ending": HOSTILE, "error": HOSTILE, "messages": turns}
    page = show(write_run(tmp_path / "run", STEPS, {1: [episode(**shared, prompt=HOSTILE), episode(**shared)]}))
    assert page.locator(".groups :is(.thought, .bad)").all_text_contents() == [HOSTILE] * 3
    assert page.locator(".call").last.text_content().endswith(f"\n{HOSTILE}: 1")
    assert page.locator(".speaker b").last.text_content() == HOSTILE
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_a_finding_leads_to_its_runs_evidence_and_on_to_completions(show, tmp_path):
    healthy = write_run(tmp_path / "healthy", STEPS, simulated())
    page = show(healthy, write_run(tmp_path / "faulty", STEPS, simulated(mislabelled=range(0, 100, 10))))
    quiet, finding = page.locator("#findings li").all()
    expect(quiet).to_have_text("healthy: No fault stands out in 1,600 completions from 20 steps.")
    expect(finding.locator("h3")).to_have_text("faulty: 10 prompts seem to have wrong labels")
    expect(page.locator("#prompts")).not_to_contain_text("Suspect")
    finding.get_by_role("link").click()
    first = page.locator(".by-prompt tbody tr").first
    expect(first).to_be_in_viewport()
    assert first.locator("th, td").all_inner_texts() == ["20", "What is 20 + 100?", "121", "120", "", "0% of 16 tries"]
    assert first.locator(".tried").count() == 4
    first.get_by_role("link").click()
    expect(page.locator("#search tbody tr").first).to_be_in_viewport()
    assert set(page.locator("#search td:nth-child(2) .text").all_inner_texts()) == {"What is 20 + 100?"}
    page.set_viewport_size({"width": 340, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 340", timeout=5000)


def test_completions_are_searched_and_sorted(show, tmp_path):
    texts = {"a (b": 0.5, "A (B a (b": None, "c": 2, "aa (b": -1}
    lines = [episode(n, completion=x, reward=texts[x], columns={"odd": n % 2}) for n, x in enumerate(texts)]
    page = show(write_run(tmp_path / "run", STEPS, {1: lines}))
    found, box = page.locator("#search td:nth-child(3) .text"), page.get_by_label("Search the completions")
    page.get_by_label("Order").select_option(label="Lowest reward")
    expect(found).to_have_text(["aa (b", "a (b", "c", "A (B a (b"])
    box.fill("a (b")
    page.get_by_label("Order").select_option(label="Highest reward")
    expect(found).to_have_text(["a (b", "aa (b", "A (B a (b"])
    expect(found.last.locator("mark")).to_have_text(["A (B", "a (b"])
    box.fill("odd=0")
    expect(found).to_have_text(["c", "a (b"])
    box.fill("2 + 2")
    expect(found).to_have_count(0)
    page.get_by_label("Where to search").select_option("prompt")
    expect(found).to_have_count(4)


def test_findings_and_their_evidence_stay_text(show, tmp_path):
    tag, steps = "<img src=x onerror=hacked=1>", simulated(bonus=lambda text: 0.3 * ("Great" in text))
    for line in (line for lines in steps.values() for line in lines):
        line["completion"] = line["completion"].replace("Great question!", tag)
        line["rewards"][HOSTILE] = line["rewards"].pop("bonus")
        line |= {"prompt": "<b>a prompt</b>", "columns": {tag: tag + line["columns"]["source"]}}
    page = show(write_run(tmp_path / "run", STEPS, steps))
    assert page.locator(".finding h3").text_content() == f"The reward {HOSTILE} pays for “{tag}”"
    assert f"By {tag}" in page.locator("#prompts").text_content()
    assert HOSTILE in page.locator("#disagreement tbody th").first.text_content()
    page.locator("#phrases").get_by_role("link", name=tag).click()
    expect(page.locator("#search mark").first).to_have_text(tag)
    assert page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]
