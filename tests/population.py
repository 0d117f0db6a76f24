"""Which ids a table holds under admission and eviction, by the documented rules, in plain dicts."""

from collections import Counter


class Population:
    def __init__(self, admit_after=None, max_rows=None, evict=None, ttl_steps=None):
        self.admit_after, self.max_rows, self.evict, self.ttl_steps = admit_after, max_rows, evict, ttl_steps
        self.uses = {}  # by id: occurrences, last step
        self.waiting = Counter()
        self.totals = dict.fromkeys(("admitted", "refused", "evicted", "expired"), 0)
        self.steps = 0

    def step(self, ids):
        """Returns the ids that learn in this step, and those that go after it."""
        self.steps += 1
        seen = Counter(ids)
        learning = {i for i in seen if i in self.uses or not self.admit_after}
        for i, count in seen.items():
            if i not in learning:
                self.totals["refused"] += count
                self.waiting[i] += count
                if self.waiting[i] < self.admit_after:
                    continue
                count = self.waiting.pop(i)
            self.totals["admitted"] += i not in self.uses
            self.uses[i] = (self.uses.get(i, (0, 0))[0] + count, self.steps)

        expired = [
            i for i, (_, last) in self.uses.items() if self.ttl_steps and self.steps - last >= self.ttl_steps
        ]
        rest = sorted(self.uses.keys() - set(expired), key=self._rank)
        evicted = rest[: max(len(rest) - self.max_rows, 0)] if self.evict else []
        self.totals["expired"] += len(expired)
        self.totals["evicted"] += len(evicted)
        for i in expired + evicted:
            del self.uses[i]
        return learning, expired + evicted

    def write(self, ids):
        for i in ids:
            self.waiting.pop(i, None)
            self.uses[i] = (self.uses.get(i, (0, 0))[0], self.steps)

    def erase(self, ids):
        for i in ids:
            self.uses.pop(i, None)
            self.waiting.pop(i, None)

    def _rank(self, i):
        count, last = self.uses[i]
        return count if self.evict == "lfu" else 0, last, i


POLICIES = [
    {"admit_after": 3},
    {"max_rows": 40, "evict": "lru"},
    {"max_rows": 40, "evict": "lfu"},
    {"ttl_steps": 4},
    {"admit_after": 2, "max_rows": 30, "evict": "lru", "ttl_steps": 6},
    {"admit_after": 2, "max_rows": 30, "evict": "lfu", "ttl_steps": 6},
]


def label(policy):
    return "-".join(map(str, policy.values()))
