"""Padded token ids that reach an attention layer without a mask."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from lightning_debugkit import severity, source
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.learning.calls import CallMonitor, attention_arguments
from lightning_debugkit.probe.call import Call, is_integral
from lightning_debugkit.probe.mode import Probe
from lightning_debugkit.run.steps import Step
from lightning_debugkit.trees import KeyPath

PADDING_NOT_MASKED = Code(
    "padding-not-masked",
    detects="Padded token ids that reach an attention layer which has no mask. It is a note where neither the batch's "
    "attention_mask nor the embedding's padding_idx says what padding is, or where the attention is written by hand, "
    "until the run turns out not to learn.",
    matters="Each token attends to the padding, so a text's result depends on how long the others in its batch are.",
    example='model(batch["input_ids"])  # no attention_mask',
    fix="pass the tokenizer's attention_mask to the model; torch's layers take key_padding_mask or "
    "src_key_padding_mask, which is boolean and True at padding",
)

_SCORES = ("matmul", "bmm", "baddbmm", "einsum", "mul", "div", "truediv", "add", "masked_fill", "where")
_MAX_TOKENS = 2**18


def are_tokens(call: Call, value: Tensor) -> bool:
    """Whether a value holds whole numbers from the batch."""
    origin = call.origin(value)
    return is_integral(value) and 0 < value.numel() <= _MAX_TOKENS and bool(origin.fields) and not origin.learned


def padding_of(call: Call, rows: Tensor, padding_id: int | None) -> tuple[Tensor, bool]:
    """Where these sequences are padded, and whether the program says so.

    Otherwise it is a guess: the token that ends several rows may be a real symbol.
    """
    for path, mask in call.context.leaves:
        if path[-1:] == ("attention_mask",) and mask.shape == rows.shape:
            padded = mask.cpu() == 0
            if len(rows[padded].unique()) == 1:  # otherwise it is not the mask of these ids
                return padded, True
    if padding_id is not None:
        padded = rows == padding_id
        if _rows_that_end_in(padded) or _rows_that_end_in(padded.flip(1)):
            return padded, True
    padded = rows == rows[:, -1].mode().values
    return padded & (_rows_that_end_in(padded) >= 2), False


def _rows_that_end_in(token: Tensor) -> int:
    """How many rows end in a run of the marked token; 0 if another token ever follows it."""
    return 0 if (token[:, :-1] & ~token[:, 1:]).any() else int(token[:, -2:].all(1).sum())


class _Padding(NamedTuple):
    """The padding of a batch of token ids."""

    fields: frozenset[KeyPath]
    where: Tensor
    certain: bool


class PaddingNotMaskedMonitor(CallMonitor):
    """Looks at the first attention over padded tokens. A later one may attend to an encoder's padding on purpose."""

    title = "attention masks"
    order = 166
    operations = ("embedding", "scaled_dot_product_attention", "multi_head_attention_forward", "softmax")

    def begin(self, step: Step, probe: Probe) -> None:
        self._padded: list[_Padding] = []

    def inspect(self, call: Call) -> Finding | None:
        if call.name == "embedding":
            self._find_padding(call)
            return None
        if not self._padded or (attention := _keys_of(call)) is None:
            return None
        keys, length = attention
        fields = call.origin(keys).fields
        attended = [padding for padding in self._padded if padding.fields <= fields]
        self._padded = [padding for padding in self._padded if not padding.fields <= fields]
        # A class token may have been put in front.
        padding = next((padding for padding in attended if length - padding.where.shape[1] in (0, 1)), None)
        if padding is None or _is_masked(call, padding.where):
            return None
        finding = PADDING_NOT_MASKED.finding(
            f"{padding.where.float().mean():.0%} of this batch's token ids {'are' if padding.certain else 'look like'} "
            f"padding, but {call.layer() or 'attention'} gets no attention mask that hides them",
            location=call.location(),
        )
        # The user's own attention may yet multiply its weights by a mask.
        by_hand = call.name == "softmax" and source.locate(source.stack())[1] is None
        return finding if padding.certain and not by_hand else severity.suspect(finding)

    def _find_padding(self, call: Call) -> None:
        tokens = call[0]
        if len(self._padded) >= 4 or not are_tokens(call, tokens) or tokens.ndim != 2 or min(tokens.shape) < 2:
            return
        fields = call.origin(tokens).fields
        tokens = tokens.cpu()
        if len(tokens.unique()) < 4:  # segment ids
            return
        for rows in (tokens, tokens.T):
            padded, certain = padding_of(call, rows, call.get("padding_idx"))
            if padded.float().mean() >= 0.1 and not padded.all(1).any():
                self._padded.append(_Padding(fields, padded, certain))
                return


def _keys_of(call: Call) -> tuple[Tensor, int] | None:
    """For a call of attention, its keys and their number."""
    if call.name != "softmax":
        keys = attention_arguments(call)["key"]
        return keys, keys.shape[0 if call.name == "multi_head_attention_forward" else -2]
    scores = call[0]
    is_attention = scores.ndim >= 3 and scores.shape[-1] == scores.shape[-2] and call.origin(scores).op in _SCORES
    return (scores, scores.shape[-1]) if is_attention else None


def _is_masked(call: Call, padded: Tensor) -> bool:
    if call.name == "softmax":
        return not call.result.all()
    arguments = attention_arguments(call)
    of_keys = arguments.get("key_padding_mask")
    if of_keys is not None and of_keys.cpu().bool().equal(~padded):  # it is the wrong way round
        return False
    return arguments.get("is_causal") or _hides(of_keys) or _hides(arguments.get("attn_mask"))


def _hides(mask: Tensor | None) -> bool:
    """A mask of floats is added to the scores, so one of 0 and 1 hides nothing."""
    return mask is not None and bool(mask.max().float() - mask.min().float() > int(mask.is_floating_point()))
