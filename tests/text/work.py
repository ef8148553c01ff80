"""Counts the work that a parser does, so that a test of its complexity needs no clock.

The count has three parts: lines of Python, characters that are copied or searched in the prompt, and the steps that
a backtracking matcher takes for each call of a module's regular expressions.
"""

import contextlib
import re
import sys
from re import _compiler, _parser
from unittest import mock


class Work:
    def __init__(self):
        self.count = 0

    def of(self, function, text, modules):
        """Calls `function(text)`, and returns its work. The patterns that are counted are those of `modules`."""
        work = self

        class Text(str):
            def __getitem__(self, key):
                part = super().__getitem__(key)
                work.count += len(part)
                return part

            def rfind(self, wanted, start=0, stop=None):
                found = super().rfind(wanted, start, stop)
                work.count += max(0, (len(self) if stop is None else stop) - max(found, start))
                return found

        def trace(frame, event, argument):
            self.count += 1
            return trace if frame.f_code.co_filename != __file__ else None

        with contextlib.ExitStack() as stack:
            calls = []
            for module in modules:
                for name, value in vars(module).items():
                    if isinstance(value, re.Pattern):
                        stack.enter_context(mock.patch.object(module, name, _Recorded(value, calls)))
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(trace)
            function(Text(text))
        for pattern, method, searched, start in calls:
            self._search(pattern, method, searched, start)
        return self.count

    def _search(self, pattern, method, text, start):
        tree = _parser.parse(pattern.pattern, pattern.flags)
        while start <= len(text):
            end = next(self._ends(tree, list(tree), text, start), None)
            found = pattern.match(text, start)
            assert end == (found and found.end()), "This matcher disagrees with Python's."
            if method == "match" or (method == "search" and found):
                return
            start = max(start + 1, end or 0)

    def _ends(self, tree, nodes, text, at):
        """Yields each position at which a match of `nodes` from `at` ends, in the order in which they are tried."""
        self.count += 1
        if not nodes:
            yield at
            return
        (kind, value), *rest = nodes
        if kind is _parser.BRANCH:
            for branch in value[1]:
                yield from self._ends(tree, [*branch, *rest], text, at)
        elif kind is _parser.SUBPATTERN:
            yield from self._ends(tree, [*value[-1], *rest], text, at)
        elif kind is _parser.MAX_REPEAT and value[:2] == (0, 1):
            yield from self._ends(tree, [*value[2], *rest], text, at)
            yield from self._ends(tree, rest, text, at)
        else:  # one character, an assertion about its neighbours, or a run of characters
            found = _compiled(tree, nodes[0]).match(text, at)
            if found and kind is _parser.MAX_REPEAT:
                assert value[2].getwidth() == (1, 1), "Only single characters may be repeated."
                self.count += found.end() - at
                for end in range(found.end(), at + value[0] - 1, -1):
                    yield from self._ends(tree, rest, text, end)
            elif found:
                yield from self._ends(tree, rest, text, found.end())


def _compiled(tree, node):
    known = vars(tree).setdefault("compiled", {})
    if id(node) not in known:
        known[id(node)] = _compiler.compile(_parser.SubPattern(tree.state, [node]))
    return known[id(node)]


class _Recorded:
    """Stands in for a compiled pattern, and notes what it is applied to."""

    def __init__(self, pattern, calls):
        self.pattern, self.calls = pattern, calls

    def __getattr__(self, method):
        def call(*arguments):
            text, *start = arguments[1:] if method == "sub" else arguments
            self.calls.append((self.pattern, method, "".join(text), start[0] if start else 0))
            return getattr(self.pattern, method)(*arguments)

        return call
