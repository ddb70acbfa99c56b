"""Reads the text of a compiled program."""

import math
import re
from typing import NamedTuple

_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_LINE = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")


class Op(NamedTuple):
    name: str
    kind: str
    results: list  # the type and the shape of each
    operands: list  # their names
    rest: str


def arrays(text):
    return [(kind, [int(size) for size in shape.split(",") if size]) for kind, shape in _ARRAY.findall(text)]


class Program:
    def __init__(self, text):
        self.blocks, self.ops = {}, {}
        for line in text.splitlines():
            if line.endswith("{") and not line.startswith(" "):
                block = self.blocks["ENTRY" if line.startswith("ENTRY") else line.split()[0][1:]] = []
            elif found := _LINE.match(line):
                name, results, kind, operands, rest = found.groups("")
                block.append(Op(name, kind, arrays(results), re.findall(r"%([\w.-]+)", operands), rest))
                self.ops[name] = block[-1]

    def run(self, block="ENTRY", times=1):
        """Each op whose results are in the device's memory, and how often it runs.

        A loop that ends by the data counts once.
        """
        for op in self.blocks[block]:
            yield op, times
            if op.kind == "while":
                trips = re.search(r'known_trip_count":{"n":"(\d+)', op.rest)
                yield from self.run(re.search(r"body=%([\w.-]+)", op.rest)[1], times * int(trips[1] if trips else 1))
            elif op.kind in ("call", "async-start", "conditional"):
                for inner in re.findall(r"%([\w.-]+)", op.rest):
                    yield from self.run(inner, times) if inner in self.blocks else ()

    def calls(self, kernel):
        """Of a Pallas kernel, in one run of the program."""
        return [op for op, times in self.run() if f'name = "{kernel}"' in op.rest for _ in range(times)]

    def parts(self, op):
        """Those of a fusion, which may hold a kernel's call with the slices that it reads."""
        return self.blocks[re.search(r"calls=%([\w.-]+)", op.rest)[1]] if op.kind == "fusion" else [op]

    def sizes(self, op):
        """Of any axis of its results and its operands."""
        return {size for x in (op, *map(self.ops.get, op.operands)) for _, shape in x.results for size in shape}

    def flops(self, op):
        """Of its matmuls. Those in a Pallas kernel can't be seen."""
        if op.kind == "fusion":
            return sum(map(self.flops, self.parts(op)))
        if op.kind != "dot" and "__cublas" not in op.rest:
            return 0
        summed = re.search(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)', op.rest)[1]
        left = self.ops[op.operands[0]].results[0][1]
        return 2 * math.prod(op.results[0][1]) * math.prod(left[int(n)] for n in re.findall(r"\d+", summed))
