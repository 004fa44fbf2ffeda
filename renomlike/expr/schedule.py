"""Dividing a graph into kernels.

First the *goals* are chosen: the results, the long reductions, and the values that would be dear
to compute wherever they are read. Then goals that walk the same shape are merged, those with the
most memory traffic in common first. A goal is written out only if another kernel, or something
outside the graph, reads it.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ..base.layout import Order
from .goals import MOST_LENGTH, Goal, dear_terms
from .graph import Graph, Move, Term, is_long
from .kernel import Kernel
from .survey import LARGER, TINY, Reads, Survey, is_much_of

_MOST_REDUCTIONS, _MOST_LOOPS, _MOST_GOALS = 32, 6, 96
_SHORT_LENGTH = 16  # Terms of a small value that every reader may compute again.
_NEIGHBOURS = 12  # With how many other readers of a value a goal is compared.
_CHEAP = 16  # Instructions for an element.
_BRIEF = 1 << 19  # Elements that take about as long as a launch.


class _Group:
    """Goals that can share a kernel.

    Attributes:
        lead: The goal whose walk the kernel makes.
        after: The goals that must be known first, however indirectly.
    """

    def __init__(self, goals: list[Goal], after: set[int]) -> None:
        self.goals, self.after = sorted(goals, key=lambda goal: goal.term), after
        self.members = {goal.term for goal in goals}
        self.lead = max(self.goals, key=lambda goal: (goal.size, bool(goal.runs)))
        self.width = max(goal.width for goal in goals)

    def needs(self) -> set[int]:
        return {n for goal in self.goals for n in goal.needs}

    def length(self) -> int:
        """About how many terms the kernel's text holds."""
        return sum({n: count for goal in self.goals for n, count in goal.places.items()}.values())

    def is_sound(self) -> bool:
        loops: dict[int, int] = {}  # How many each goal waits for. Each repeats the work before it.
        lead, rows = self.lead, self.lead.size
        for length, is_reduced in lead.runs:
            rows //= length if is_reduced else 1
        if self.width and not lead.width and lead.size > _BRIEF:  # Its loads would be narrow.
            return False
        reductions = [goal for goal in self.goals if goal.runs]
        if len(reductions) > _MOST_REDUCTIONS or len(self.goals) > _MOST_GOALS:
            return False
        for goal in self.goals:
            is_full = goal.size == lead.size
            fits = goal.layout == lead.layout if is_full else goal.size == rows
            if not fits or goal.runs not in ((), lead.runs) or goal.width not in (0, self.width):
                return False
            if goal.is_double != lead.is_double:
                return False
            inside = self.members & goal.needs.keys()
            if any(goal.needs[n] not in ((), lead.runs) for n in inside):
                return False
            earlier = max([loops[n] for n in inside], default=0)
            if is_full and earlier and not lead.has_many_rows():
                return False
            loops[goal.term] = earlier + bool(goal.runs)
        return max(loops.values()) <= _MOST_LOOPS


class Schedule:
    """The kernels for some terms of a graph.

    Args:
        graph: All that the results are made from, and other terms that may be wanted later.
        results: The terms to store. The long reductions are stored too.
        order: The results' memory order; None follows their operands.
        flush: Whether to store as well all that is dear and has consumers outside the graph.
            Otherwise that happens only where a kernel can do it on its way.

    Attributes:
        kernels: In the order in which to run them. Their terms are numbered as in the graph, and
            each comes with the terms that it computes or reads.
    """

    def __init__(
        self, graph: Graph, results: Sequence[int], order: Order | None = None, flush: bool = False
    ) -> None:
        self.graph, self.survey = graph, Survey(graph)
        for n in results if order else ():
            self.survey.orders[n] = order
        terms = [n for n, term in enumerate(graph) if type(term) is Term]
        inside = Counter(j for n in terms for j in graph[n].operands)
        self._wanted = {n for n in terms if graph[n].uses > inside[n] or not inside[n]}
        self._roots = {*results, *(n for n in terms if is_long(graph, n))}
        self._choose_goals({n for n in terms if inside[n] > 1} | self._wanted, flush)

        self._groups: dict[int, _Group] = {}
        for n in sorted(self._needed & self._goals.keys()):
            self._groups[n] = self._alone(self._goals[n])
        self._merge_all(self._pairs())
        self._dissolve()
        for n in sorted(self._goals.keys() - self._needed):
            self._ride(self._goals[n])
        self._recompute()
        self._merge_brief()
        self.kernels = self._kernels()

    def _choose_goals(self, shared: set[int], flush: bool) -> None:
        survey, graph = self.survey, self.graph
        reads: dict[int, Reads] = {}
        if flush:
            reads = {n: survey.whole(n) for n in self._wanted}
        self._barriers = survey.barriers(reads, self._roots)
        dear = set(dear_terms(survey, self._barriers, shared))
        if flush:
            self._roots |= self._reached(self._wanted, self._barriers | dear)
        self._needed = set(self._roots)
        for n in reversed(range(len(graph))):
            if n in self._needed and type(graph[n]) is Term:
                self._needed.update(graph[n].operands)
        # A goal that need not be computed now is left alone unless it is a plain formula.
        optional = {n for n in dear - self._needed if self._is_plain(n, dear)}
        self._goals: dict[int, Goal] = {}
        for n in sorted(self._barriers | dear & self._needed | optional):
            self._goals[n] = Goal(survey, n, self._goals)

    def _is_plain(self, n: int, dear: set[int]) -> bool:
        """Whether all that is computed just for this term is computed once for each element."""
        survey, reads = self.survey, {n: self.survey.whole(n)}
        for j in reversed(range(n + 1)):
            if j in reads and type(self.graph[j]) is Term and j not in self._needed:
                is_once = len(reads[j]) == 1 and LARGER * survey.sizes[j] >= survey.sizes[n]
                if not (is_once or survey.sizes[j] == 1 or survey.is_view(j)):
                    return False
                survey.follow(reads, j, reads[j])
        return True

    def _reached(self, terms: Iterable[int], ends: Iterable[int]) -> set[int]:
        """The first of ``ends`` on each way down from the terms."""
        return (ends := set(ends)).intersection(self._under(terms, ends))

    def _under(self, terms: Iterable[int], ends: set[int]) -> list[int]:
        """The terms, each after its operands, in an order that only their structure decides."""
        found: dict[int, None] = {}
        stack = list(terms)[::-1]
        while stack:
            term = self.graph[n := stack[-1]]
            operands = term.operands if type(term) is Term and n not in ends else ()
            if waiting := [j for j in reversed(operands) if j not in found]:
                stack += waiting
            else:
                found[stack.pop()] = None
        return list(found)

    # ---- Merging ----

    def _alone(self, goal: Goal) -> _Group:
        needs = [self._groups[n] for n in goal.needs]
        return _Group([goal], set().union(*(group.after | group.members for group in needs)))

    def _pairs(self) -> list[tuple[int, int]]:
        """The goals that have something in common; the most, and then the nearest, first."""
        readers, common = defaultdict(list), Counter[tuple[int, int]]()
        for n in self._groups:
            goal = self._goals[n]
            for j in goal.terms:
                if j in self._goals or is_much_of(self.survey.sizes[j], goal.size):
                    readers[j].append(n)
        for j, goals in readers.items():
            for k, a in enumerate(goals):
                for b in goals[k + 1 : k + 1 + _NEIGHBOURS]:
                    common[a, b] += self.survey.sizes[j] * (2 if a == j else 1)
        return sorted(common, key=lambda pair: (-common[pair], pair[1] - pair[0], pair))

    def _merge_all(self, pairs: list[tuple[int, int]]) -> None:
        """A pair that cannot merge may do so once one of them holds what lies between them."""
        tried: set[tuple[_Group, _Group]] = set()
        count = -1
        while count < len(tried):
            count = len(tried)
            for a, b in pairs:
                if (groups := (self._groups[a], self._groups[b])) not in tried:
                    tried.add(groups)
                    self._merge(*groups)

    def _merge(self, a: _Group, b: _Group) -> bool:
        if a is b:
            return True
        members = a.members | b.members
        after = (a.after | b.after) - members
        if any(self._groups[n].after & members for n in after):
            return False
        merged = _Group(a.goals + b.goals, after)
        if not merged.is_sound() or merged.length() > max(MOST_LENGTH, a.length(), b.length()):
            return False
        self._groups.update(dict.fromkeys(members, merged))
        for group in set(self._groups.values()):
            if group.after & members:
                group.after |= after | members
        return True

    def _merge_brief(self) -> None:
        """Let small kernels that walk alike share a launch, though they have nothing in common."""
        last: dict[tuple, int] = {}
        for group in list(self._in_order()):
            if (lead := group.lead).size <= _BRIEF:
                if (walk := (lead.shape, lead.runs)) in last:
                    self._merge(self._groups[last[walk]], group)
                last[walk] = min(group.members)

    def _dissolve(self) -> None:
        """Drop the kernels that save less than they cost. Their readers compute those values."""
        above: dict[int, int] = {}  # The longest text of dropped ones that leads to each goal.
        for group in sorted(set(self._groups.values()), key=lambda group: -group.lead.term):
            if group.members.isdisjoint(self._barriers | self._roots):
                others = [self._groups[n] for n in self._groups if n not in group.members]
                readers = {g for g in others if any(group.members & x.terms for x in g.goals)}
                uses = len(readers) + bool(
                    self._reached(self._wanted, self._groups) & group.members
                )
                is_small = group.lead.size * max(group.width, 1) <= TINY
                length = group.length() + max(above.get(n, 0) for n in group.members)
                if length <= (MOST_LENGTH if uses < 2 else _SHORT_LENGTH * is_small):
                    above |= {n: max(above.get(n, 0), length) for n in group.needs()}
                    self._inline(group.members)

    def _recompute(self) -> None:
        """Drop the cheap goals whose readers have their inputs at hand anyway."""
        lasting = self._barriers | self._roots | self._reached(self._wanted, self._groups)
        for n in sorted(self._groups.keys() - lasting, reverse=True):
            goal, home = self._goals[n], self._groups[n]
            others = set(self._groups.values()) - {home}
            readers = [group for group in others if n in group.needs()]
            if not readers or goal.cost(self.survey) > _CHEAP:
                continue
            written = lasting.union(*(group.needs() for group in others))
            inputs = self._inputs(goal)
            extra = sum(self._bytes(j) for j in inputs if j in home.members and j not in written)
            for group in readers:
                at_hand = set().union(*(other.terms for other in group.goals))
                extra += sum(self._bytes(j) for j in inputs - at_hand)
            if extra <= self._bytes(n) * len(readers):
                home.goals.remove(goal)
                home.members.remove(n)
                self._inline({n})

    def _inline(self, gone: set[int]) -> None:
        """Let these be goals no more."""
        for n in sorted(gone, reverse=True):
            inlined = self._goals[n]
            del self._groups[n]
            for goal in self._goals.values():
                if n in goal.needs:
                    del goal.needs[n]
                    goal.terms |= inlined.terms
                    goal.places |= inlined.places
                    goal.needs |= dict.fromkeys(inlined.needs)
        for group in self._groups.values():
            group.after -= gone

    def _inputs(self, goal: Goal) -> set[int]:
        return {j for j in goal.terms if j in goal.needs or type(self.graph[j]) is not Term}

    def _bytes(self, n: int) -> int:
        return self.survey.sizes[n] * self.graph[n].dtype.itemsize

    def _ride(self, goal: Goal) -> None:
        """Compute a goal ahead of need, if a kernel has at hand twice the bytes that it takes."""
        if not goal.needs.keys() <= self._groups.keys():
            return
        stored, alone = self._inputs(goal), self._alone(goal)
        for group in dict.fromkeys(self._groups.values()):
            at_hand = {j for other in group.goals for j in other.terms}.intersection(stored)
            saved = sum(self._bytes(j) * (2 if j in group.members else 1) for j in at_hand)
            if saved >= 2 * self._bytes(goal.term) and self._merge(group, alone):
                return

    # ---- The result ----

    def _in_order(self) -> Iterator[_Group]:
        """As near to the program's order as may be, which frees memory as early as it does."""
        left = sorted(set(self._groups.values()), key=lambda group: max(group.members))
        done: set[int] = set()
        while left:
            group = next(group for group in left if group.after <= done)
            left.remove(group)
            done |= group.members
            yield group

    def _kernels(self) -> list[tuple[Kernel, list[int]]]:
        goals, kernels = set(self._groups), []
        read = self._roots | self._reached(self._wanted, goals)
        for group in reversed(list(self._in_order())):
            if results := sorted(group.members & read):
                terms = self._under(results, goals - group.members)
                read |= goals.intersection(terms)
                lead, across = group.lead, tuple(self._across(group))
                axes = tuple(axis for axis in lead.axes if lead.shape[axis] > 1)
                walk = lead.shape, lead.order, axes, group.width, across
                kernels.append((Kernel(self.graph, tuple(results), *walk), terms))
        return kernels[::-1]

    def _across(self, group: _Group) -> Iterator[int | None]:
        for n, axis in enumerate(self.survey.across):
            axis = self._goals[n].across if n in group.members else axis
            yield axis if axis is not None and self.graph[n].shape[axis] == group.width else None


def narrowest(graph: Graph) -> int:
    """How many of the first terms to compute now, to leave the least between them and the rest.

    It lies in the later half. The terms after it show which earlier values a loop carries on.
    """
    survey, last = Survey(graph), {}
    terms = [n for n, term in enumerate(graph) if type(term) is Term]
    for n in terms:
        for j in graph[n].operands:
            while type(graph[j]) is Term and isinstance(graph[j].op, Move):
                j = graph[j].operands[0]
            last[j] = n
    barriers = survey.barriers({n: survey.whole(n) for n in terms if not graph[n].uses})
    changes = [0] * (len(graph) + 1)
    for n in last.keys() & set(terms) - barriers:
        size = survey.sizes[n] * (LARGER if survey.inflated[n] else 1)
        changes[n + 1] += size
        changes[last[n] + 1] -= size
    crossing = list(itertools.accumulate(changes))
    choices = terms[len(terms) // 2 : len(terms) * 7 // 8] or terms[-1:]
    return min(reversed(choices), key=lambda n: crossing[n + 1]) + 1
