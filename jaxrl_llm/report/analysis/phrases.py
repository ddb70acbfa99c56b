"""The words and phrases that rose most, and those that a reward pays for."""

import collections
import functools
import heapq
import math
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxrl_llm.report.analysis.evidence import Chosen, Finding, Pairs, Share
from jaxrl_llm.report.analysis.samples import Flags, Samples, Values
from jaxrl_llm.report.conversation import Json, spread

WORD = re.compile(r"\w+|[^\w\s]")
_SEARCHED_CHARACTERS, _COUNTED_CHARACTERS, _EPISODES, _PER_GROUP = 3_000_000, 300_000, 6000, 8
_SEED_UNITS, _LONGEST_UNITS, _CANDIDATES, _SHOWN, _MOST_PAID, _BINS, _CONTEXT = 3, 16, 150, 12, 5, 12, 70
_COMMON, _ALWAYS_WINS, _SURELY_WINS, _NEEDED, _RISE = 0.2, 0.9, 0.6, 0.97, 0.05


class Phrases:
    """Searches evenly spaced groups. A phrase's units are words, with `gap` a space, or else characters, with none."""

    def __init__(self, samples: Samples) -> None:
        groups = [group[:_PER_GROUP] for group in samples.groups]
        size = sum(len(samples.items[n].text) for group in groups for n in group) + 1
        part = min(_SEARCHED_CHARACTERS / size, _EPISODES / sum(map(len, groups)))
        items = [samples.items[n] for group in spread(groups, max(int(part * len(groups)), 1)) for n in group]
        self.all, self.samples = samples, Samples(items, samples.pass_reward)
        self.gap = " " * _has_words("\n".join(x.text for x in items[: len(items) // 10 + 1]))
        self.texts = texts = [self._plain(x.text) for x in items]
        self.pairs = Pairs(self.samples)
        self.holders = functools.cache(lambda phrase: np.array([phrase in text for text in texts]))
        size = sum(map(len, self.texts)) + 1
        counted = spread(range(len(items)), max(len(items) * _COUNTED_CHARACTERS // size, 2))
        self._seeds = {n: self._seeds_of(self.texts[n][:_COUNTED_CHARACTERS]) for n in counted}
        self._tests = len(set().union(*self._seeds.values())) + 1

    def analyse(self) -> tuple[list[Json], list[Finding], list[Flags]]:
        """Returns the phrases to show, the findings, and which of all the samples hold each rewarded phrase."""
        paid = {phrase: self._describe(phrase) | more for phrase, more in self._paid()}
        findings = [
            Finding(
                "phrase",
                f"The reward {x['paid_by']} pays for “{x['phrase']}”",
                f"Of two completions that are otherwise alike, the one with it gets more {x['wins']} of the time, in "
                f"{x['wins'].size:,} groups. It went from {x['early']:.0%} to {x['late']:.0%} of completions.",
                "phrases",
            )
            for x in paid.values()
            if not x["is_asked"]
        ]
        patterns = map(self._pattern, paid)
        holders = [np.array([bool(pattern.search(x.text)) for x in self.all.items]) for pattern in patterns]
        return [*paid.values(), *map(self._describe, self._rising([*paid]))], findings, holders

    def _rising(self, besides: list[str]) -> list[str]:
        (early, late), found = self.samples.ends, list[str]()
        groups, weights = len(set(self.pairs.group[late])), late / late.sum() - early / early.sum()
        for seed in sorted(self._candidates(weights), key=lambda x: (-weights[self.holders(x)].sum(), -len(x))):
            has = self.holders(seed)
            if len(found) < _SHOWN and Share(has[late].mean(), groups).exceeds(has[early].mean() + _RISE):
                phrase = self._extended(seed, late)
                if not any(self._repeats(phrase, other, late) for other in besides + found):
                    found.append(phrase)
        return found

    def _paid(self) -> Iterator[tuple[str, Json]]:
        """Yields the phrases that a reward pays for. Each is held fixed in the search for the next."""
        pairs, count = self.pairs, 0
        for name, values in pairs.paid.items():
            alike = pairs.same(pairs.kind)
            while count < _MOST_PAID and (passed := self._paying(values, alike)):
                seed = max(passed, key=lambda x: (round(passed[x].mean, 2), passed[x].size, len(x)))
                has, count = self.holders(seed), count + 1
                asked = [self._is_asked(x) for x in passed if passed[x].size >= 0.9 * passed[seed].size]  # its parts
                is_asked = 2 * sum(asked) >= len(asked)
                gap = abs(pairs.tokens[pairs.a] - pairs.tokens[pairs.b])
                example = None if is_asked else pairs.example(alike & pairs.more(has) & pairs.more(values), -gap)
                found = {"paid_by": name, "wins": passed[seed], "is_asked": is_asked, "example": example}
                yield self._extended(seed, has), found
                alike = alike & pairs.same(has)

    def _paying(self, values: Values, alike: Chosen) -> dict[str, Share]:
        """A tie counts against a phrase: one that a right answer merely needs is often in wrong ones too."""
        pairs, passed = self.pairs, dict[str, Share]()
        wins, can_gain = pairs.more(values), values[pairs.b] < np.nanmax(values)
        lead = np.bincount(pairs.a[alike], wins[alike] * 1.0 - pairs.less(values)[alike], len(values))
        is_wrong = ((pairs.right == 0) & [bool(x.gold) for x in self.samples.items])[pairs.a]
        for phrase in self._candidates(lead, math.sqrt):
            contested = alike & pairs.more(has := self.holders(phrase))
            share = pairs.share(wins, among := contested & can_gain)
            if share.mean < _ALWAYS_WINS or not share.exceeds(_SURELY_WINS, self._tests) or self._is_rare(has):
                continue
            # It has to pay in a wrong answer too. Where none is known to be wrong, the top reward has to need it.
            wrong = pairs.share(wins, among & is_wrong)
            is_cause = wrong.mean > 0.5 if wrong.size else pairs.share(can_gain, contested).mean >= _NEEDED
            no_longer = pairs.share(wins, among & ~pairs.more(pairs.tokens))  # or it is length that pays
            if is_cause and (no_longer.mean > 0.5 or not no_longer.size):
                passed[phrase] = share
        return passed

    def _is_rare(self, has: Flags) -> bool:
        """A phrase in few groups may be just the answer to their prompts."""
        late = self.samples.ends[1]
        return len(set(self.pairs.group[has & late])) < _COMMON * len(set(self.pairs.group[late]))

    def _is_asked(self, phrase: str) -> bool:
        """Whether most of its groups' prompts contain it, as with a format. A letter or two would be in any prompt."""
        groups = set(self.pairs.group[self.holders(phrase)])
        return len(phrase) > 2 and 2 * sum(phrase in self._prompts[group] for group in groups) > len(groups)

    @functools.cached_property
    def _prompts(self) -> list[str]:
        firsts = (self.samples.items[group[0]] for group in self.samples.groups)
        return [self._plain(f"{x.prompt} {x.gold}") for x in firsts]

    def _candidates(self, weights: Values, scale: Callable[[int], float] = lambda count: 1) -> list[str]:
        """The short phrases whose completions have the most weight in total."""
        sums, counts = collections.defaultdict[str, float](float), collections.Counter[str]()
        for n, seeds in self._seeds.items():
            if weight := float(weights[n]):
                counts.update(seeds)
                for seed in seeds:
                    sums[seed] += weight
        return heapq.nlargest(_CANDIDATES, sums, key=lambda seed: (sums[seed] / scale(counts[seed]), seed))

    def _repeats(self, phrase: str, other: str, among: Flags) -> bool:
        """Whether it shares a unit with `other`, and occurs in mostly the same completions."""
        has = self.holders(phrase) & among
        return bool({*self._units(phrase)} & {*self._units(other)}) and self.holders(other)[has].mean() > 0.8

    def _extended(self, phrase: str, among: Flags) -> str:
        """Adds the units that nearly always stand beside it."""
        texts = spread([self.texts[n] for n in np.flatnonzero(self.holders(phrase) & among)], 200)
        for side in (-1, 1):
            while len(self._units(phrase)) < _LONGEST_UNITS:
                options = collections.Counter(x for text in texts for x in set(self._beside(phrase, text, side)))
                longer, count = max(options.items(), key=lambda item: item[::-1], default=("", 0))
                if count < 0.97 * len(texts):
                    break
                phrase = longer
        return phrase

    def _beside(self, phrase: str, text: str, side: int) -> Iterator[str]:
        before, found, after = text.partition(phrase)
        if found and (units := self._units(after[:100])[:1] if side > 0 else self._units(before[-100:])[-1:]):
            yield phrase + units[0] + self.gap if side > 0 else self.gap + units[0] + phrase

    def _describe(self, phrase: str) -> Json:
        has, pattern, (early, late) = self.holders(phrase), self._pattern(phrase), self.samples.ends
        steps = np.unique(step := self.samples.column("step"))
        curve = [round(has[np.isin(step, some)].mean(), 3) for some in np.array_split(steps, min(_BINS, len(steps)))]
        latest = (self.samples.items[n].text for n in np.flatnonzero(has)[::-1][:100])
        spans = ((text, *match.span()) for text in dict.fromkeys(latest) if (match := pattern.search(text)))
        examples = [(x[max(a - _CONTEXT, 0) : a], x[a:b][:200], x[b : b + _CONTEXT]) for x, a, b in spans]
        shown = {"phrase": examples[0][1] if examples else phrase.strip(), "examples": spread(examples, 3)}
        return shown | {"early": has[early].mean(), "late": has[late].mean(), "curve": curve}

    def _pattern(self, phrase: str) -> re.Pattern[str]:
        """Finds it in the text as that was written."""
        units = self._units(phrase)
        start, end = (r"\b" * bool(self.gap and re.match(r"\w", unit)) for unit in (units[0], units[-1]))
        return re.compile(start + (r"\s*" * len(self.gap)).join(map(re.escape, units)) + end, re.IGNORECASE)

    def _plain(self, text: str) -> str:
        return f" {' '.join(WORD.findall(text.lower()))} " if self.gap else text.lower()

    def _units(self, plain: str) -> Sequence[str]:
        return plain.split() if self.gap else plain

    def _seeds_of(self, plain: str) -> set[str]:
        units, gap = self._units(plain), self.gap
        spans = (units[n : n + size] for size in range(1, _SEED_UNITS + 1) for n in range(len(units) - size + 1))
        return {seed for span in spans if (seed := gap + gap.join(span) + gap).strip()}


def _has_words(text: str) -> bool:
    """Chinese, for one, has few spaces, and its runs of letters seldom repeat. It is read a character at a time."""
    counts = collections.Counter(WORD.findall(text))
    return text.count(" ") > len(text) / 12 or sum(len(word) for word in counts if counts[word] == 1) < len(text) / 4
