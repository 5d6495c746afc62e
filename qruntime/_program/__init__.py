"""A model as a program of ops. It is private, but the built-in backends import it to run programs."""

from qruntime._program.attention import AttentionOp
from qruntime._program.batch import CONTEXT, KEPT, SEQUENCES, TOKENS, Batch, Context, HeldStates
from qruntime._program.executor import RunProgram, TorchExecutor
from qruntime._program.moving_rows import ConcatRowsOp, GatherRowsOp
from qruntime._program.program import Node, Program, ProgramError, ProgramOp, Value, fields_of
from qruntime._program.projection import Projection
from qruntime._program.recurrent import CausalConvOp, RecurrenceOp
from qruntime._program.row_ops import (
    FUNCTIONS,
    ActivationOp,
    AddOp,
    AffineOp,
    ClampOp,
    DotOp,
    KeepRowsOp,
    MulOp,
    NormOp,
    RopeOp,
    RopeTableOp,
    RouteOp,
    SliceOp,
    TakeOp,
)
from qruntime._program.select_blocks import SelectBlocksOp
from qruntime._program.states import (
    PAGE,
    BlockKeys,
    BlockPages,
    ConvState,
    KVCache,
    MatrixState,
    PagedState,
    Pages,
    Slots,
    State,
    StateMemory,
)
from qruntime._program.store import Past, Span, Store
from qruntime._program.weight_ops import EmbeddingOp, LinearOp, MoeOp

__all__ = [
    "CONTEXT",
    "FUNCTIONS",
    "KEPT",
    "PAGE",
    "SEQUENCES",
    "TOKENS",
    "ActivationOp",
    "AddOp",
    "AffineOp",
    "AttentionOp",
    "Batch",
    "BlockKeys",
    "BlockPages",
    "CausalConvOp",
    "ClampOp",
    "ConcatRowsOp",
    "Context",
    "ConvState",
    "DotOp",
    "EmbeddingOp",
    "GatherRowsOp",
    "HeldStates",
    "KVCache",
    "KeepRowsOp",
    "LinearOp",
    "MatrixState",
    "MoeOp",
    "MulOp",
    "Node",
    "NormOp",
    "PagedState",
    "Pages",
    "Past",
    "Program",
    "ProgramError",
    "ProgramOp",
    "Projection",
    "RecurrenceOp",
    "RopeOp",
    "RopeTableOp",
    "RouteOp",
    "RunProgram",
    "SelectBlocksOp",
    "SliceOp",
    "Slots",
    "Span",
    "State",
    "StateMemory",
    "Store",
    "TakeOp",
    "TorchExecutor",
    "Value",
    "fields_of",
]
