"""Read NVIDIA machine code, as `cuobjdump -sass` prints it."""

import re
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?(\S+?)(?: (.*?))? ?;")
_WRITES_NO_REGISTER = ("ST", "LDGSTS", "RED.", "REDG", "BAR", "WARPSYNC", "RET", "CALL", "BRX")


class Instruction(NamedTuple):
    conditional: bool
    name: str
    operands: str

    @property
    def target(self):
        """The index of the instruction that a branch goes to."""
        return int(self.operands.rpartition("0x")[2], 16) // 16 if self.name.startswith("BRA") else None

    @property
    def is_matmul(self):
        return self.name.partition(".")[0].endswith("MMA")

    @property
    def written(self):
        found = re.match(r"(?:P\w+, )?R(\d+)\b", self.operands)
        if not found or self.name.startswith(_WRITES_NO_REGISTER):
            return range(0)
        if shape := re.match(r"\wGMMA\.64x(\d+)", self.name):
            width = int(shape[1]) // 2
        elif re.search(r"\.128|LDSM.*\.4", self.name):
            width = 4
        else:
            width = 2 if re.search(r"\.64|WIDE|LDSM.*\.2|^CS2R$", self.name) else 1
        return range(int(found[1]), int(found[1]) + width)


def parse(text):
    """Every instruction has 16 bytes, so its index is its address over 16."""
    return [Instruction(bool(guard), name, operands) for _, guard, name, operands in _LINE.findall(text)]


def main_loop(code):
    """The indices of the first loop that holds tensor-core instructions, and no such loop itself."""
    loops = (range(one.target, at + 1) for at, one in enumerate(code) if one.target is not None and one.target < at)
    return next(loop for loop in loops if any(code[at].is_matmul for at in loop))


def early_writes(code):
    """The instructions that, on some path, overwrite the left operand of a `wgmma` that no wait has retired yet."""
    # A state is the registers of each group in flight, the oldest first. The last group is still open.
    found, seen, waiting = set(), set(), [(0, (frozenset(),))]
    while waiting:
        at, groups = waiting.pop()
        if at == len(code) or (at, groups) in seen:
            continue
        seen.add((at, groups))
        one = code[at]
        if any(not group.isdisjoint(one.written) for group in groups):
            found.add(at)
        if "GMMA" in one.name:
            if left := re.match(r"\w+, R(\d+),", one.operands):
                groups = (*groups[:-1], groups[-1] | set(range(int(left[1]), int(left[1]) + 4)))
            if "gsb0" in one.operands:  # It closes its group. No wait can count more than 64, so older ones merge.
                groups = (frozenset().union(*groups[:-64]), *groups[-64:], frozenset())
        elif one.name == "WARPGROUP.DEPBAR.LE" and not one.conditional:
            groups = groups[-int(one.operands.rpartition("0x")[2], 16) - 1 :]
        while len(groups) > 1 and not groups[0]:
            groups = groups[1:]
        if one.target is not None:
            waiting.append((one.target, groups))
        always_leaves = one.name.startswith(("EXIT", "RET")) or (one.name == "BRA" and one.operands.startswith("0x"))
        if one.conditional or not always_leaves:
            waiting.append((at + 1, groups))
    return [code[at] for at in sorted(found)]
