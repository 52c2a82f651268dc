"""Takes the refusal of other devices out of a function's code, and leaves all else as it is.

There are two kinds. An *outright* refusal comes from mmdet 1.x, and BasicSR, DBNet, GLIP and many
more have copies. It is removed by testing ``input.device`` instead, which is always true.

    if not input.is_cuda:
        raise NotImplementedError

A *partial* refusal is detectron2's, which has its own way off CUDA for some calls. It is removed by
turning the ``raise`` into a jump to the code for CUDA.

    if not input.is_cuda:
        if deformable_groups != 1:
            raise NotImplementedError
        return deform_conv2d(...)

A test of ``is_cuda`` that only chooses between two ways to compute is no refusal, and stays.

This works on bytecode, since a function may have no source, or one that was edited after it loaded.
Every edit keeps the code's length, so its jumps and line numbers stay right. A *step* is the index
of an instruction.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import CodeType
from typing import NamedTuple

from deform_compat.rebinding.control_flow import FILLERS, ControlFlow
from deform_compat.rebinding.editing import Editor, has_room_for
from deform_compat.rebinding.lookups import Lookup, lookups_in

# The instructions of a condition have names that begin like this. Any other instruction may open a
# loop or a block, which our jump must not leave.
_CONDITION_PREFIXES = (
    "LOAD_",
    "COMPARE_OP",
    "IS_OP",
    "CONTAINS_OP",
    "BINARY_",
    "POP_JUMP_",
    "CALL",
    "PRECALL",
    "PUSH_NULL",
    *FILLERS,
)


class _Branch(NamedTuple):
    """A branch on ``is_cuda``. Each field is a step."""

    load: int  # It reads the attribute.
    jump: int
    on_cuda: int
    off_cuda: int


class _PartialRefusal(NamedTuple):
    """A ``raise`` statement, and where to go instead. Each field is a step."""

    first: int
    last: int
    on_cuda: int


class Refusals:
    """The refusals in one function's code."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._flow = ControlFlow(code)
        self._branches = {branch.jump: branch for branch in _branches_on_is_cuda(self._flow)}
        self._steps_on_cuda = self._reachable_steps(is_cuda=True)
        self._steps_off_cuda = self._reachable_steps(is_cuda=False)
        self._outright: list[_Branch] = []
        self._partial: list[_PartialRefusal] = []
        for branch in self._branches.values():
            if self._flow.raise_after(branch.off_cuda) is None:
                self._partial.extend(self._partial_refusals_in(branch))
            else:
                self._outright.append(branch)

    def are_removable(self) -> bool:
        """Whether there are any, and the code has room for the edit."""
        if not self._outright and not self._partial:
            return False
        # ``removed`` may add a name for each of these lookups, and "device".
        return has_room_for(self._code, new_names=len(self.lookups_on_cuda_alone()) + 1)

    def lookups_on_cuda_alone(self) -> list[Lookup]:
        """The lookups that only CUDA tensors reach, which the refusals may be there to protect."""
        steps = self._steps_on_cuda - self._steps_off_cuda
        return [lookup for lookup in lookups_in(self._code) if lookup.step in steps]

    def removed(self, new_globals: Mapping[Lookup, str]) -> CodeType:
        """The code without its refusals. Each of these lookups starts from its new global."""
        editor = Editor(self._code, self._flow)
        for branch in self._outright:
            editor.change_name(branch.load, "device")
        for lookup, name in new_globals.items():
            editor.change_name(lookup.step, name)
        for refusal in self._partial:
            editor.overwrite_with_jump(refusal.first, refusal.last, target=refusal.on_cuda)
        return editor.edited_code()

    def _reachable_steps(self, is_cuda: bool) -> set[int]:
        reached: set[int] = set()
        pending = [0]
        while pending:
            step = pending.pop()
            if step in reached:
                continue
            reached.add(step)
            branch = self._branches.get(step)
            if branch is None:
                pending.extend(self._flow.following(step))
            else:
                pending.append(branch.on_cuda if is_cuda else branch.off_cuda)
        return reached

    def _partial_refusals_in(self, branch: _Branch) -> Iterator[_PartialRefusal]:
        """Each ``raise NotImplementedError`` off CUDA that has only conditions before it."""
        flow = self._flow
        pending = [branch.off_cuda]
        while pending:
            step = pending.pop()
            if step in self._steps_on_cuda:
                continue
            last = flow.raise_after(step)
            if last is not None:
                first_loaded = flow.instructions[flow.past_fillers(step)].argval
                is_jump_forward = last < branch.on_cuda
                if first_loaded == "NotImplementedError" and is_jump_forward:
                    yield _PartialRefusal(step, last, branch.on_cuda)
            elif flow.instructions[step].opname.startswith(_CONDITION_PREFIXES):
                pending.extend(later for later in flow.following(step) if later > step)


def _branches_on_is_cuda(flow: ControlFlow) -> Iterator[_Branch]:
    for load, instruction in enumerate(flow.instructions):
        if instruction.opname != "LOAD_ATTR" or instruction.argval != "is_cuda":
            continue
        jump = flow.past_fillers(load + 1)
        opname = flow.instructions[jump].opname
        # Python 3.11 has a direction in the middle, as in POP_JUMP_FORWARD_IF_TRUE.
        if opname.startswith("POP_JUMP") and opname.endswith("IF_TRUE"):
            yield _Branch(load, jump, on_cuda=flow.target_of(jump), off_cuda=jump + 1)
        elif opname.startswith("POP_JUMP") and opname.endswith("IF_FALSE"):
            yield _Branch(load, jump, on_cuda=jump + 1, off_cuda=flow.target_of(jump))
