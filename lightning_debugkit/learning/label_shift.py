"""The labels of a causal language model: shifted twice or not at all, or with their padding counted."""

from __future__ import annotations

from torch import Tensor

from lightning_debugkit import severity, source
from lightning_debugkit.codes import Code
from lightning_debugkit.findings import Finding
from lightning_debugkit.learning.calls import CLASS_LOSSES, RECURRENT, CallMonitor, attention_arguments
from lightning_debugkit.learning.padding_not_masked import are_tokens, padding_of
from lightning_debugkit.probe.call import Call
from lightning_debugkit.probe.mode import Probe
from lightning_debugkit.run.steps import Step

LABEL_SHIFT = Code(
    "label-shift",
    detects="A causal language model whose labels are shifted twice or not at all, or whose loss counts padding. "
    "That is a note where neither the batch's attention_mask nor the embedding's padding_idx says what padding is.",
    matters="The loss falls, but the model learns to copy its input, to skip a token or to write padding.",
    example="model(input_ids=ids[:, :-1], labels=ids[:, 1:])  # a Hugging Face model shifts the labels itself",
    fix="score position t against token t + 1, and set the labels of padding to -100",
    stops_learning=True,
)

_MASKING = ("scaled_dot_product_attention", "multi_head_attention_forward", "masked_fill", "where")
_MIN_TOKENS = 16
_WRONG_SHIFTS = {
    0: (
        "the labels are not shifted: each position of a causal model is scored against its own input token",
        "score logits[:, :-1] against tokens[:, 1:]",
    ),
    2: (
        "the labels are shifted twice: position t is scored against token t + 2",
        "shift them once; a Hugging Face model does that itself, so pass it labels=input_ids",
    ),
}


class LabelShiftMonitor(CallMonitor):
    """Lines up each cross entropy's labels with the token ids that went into an embedding."""

    title = "token labels"
    order = 164
    operations = ("embedding", "linear", *CLASS_LOSSES, *RECURRENT, *_MASKING)

    def begin(self, step: Step, probe: Probe) -> None:
        self._tokens: list[tuple[Tensor, int | None]] = []
        """The ids of each embedding, with its ``padding_idx``."""
        self._by_shift: dict[int, Finding | None] = {}
        self._has_causal_mask = False
        self._recurrent: list[tuple[int, int] | None] = []
        """The layout of each recurrent layer's output, if it runs forwards."""
        self._reads_each_position = False

    def inspect(self, call: Call) -> None:
        if call.name == "embedding":
            if len(self._tokens) < 4 and are_tokens(call, call[0]) and call[0].ndim == 2:
                self._tokens.append((call[0].cpu().clone(), call.get("padding_idx")))
        elif not self._tokens:
            return
        elif call.name in CLASS_LOSSES:
            self._align(call)
        elif call.name in _MASKING:
            self._has_causal_mask = self._has_causal_mask or self._is_causal(call)
        elif call.name in RECURRENT:
            runs_forwards = len(call.args) == 9 and call.args[7] is False  # neither packed nor bidirectional
            self._recurrent.append(_layout(call.result[0]) if runs_forwards else None)
        else:  # an autoencoder reads only the last output of its recurrent layer
            self._reads_each_position |= self._recurrent == [_layout(call[0])]

    def conclude(self, step: Step) -> Finding | None:
        self._tokens = []
        # One right loss is enough: the others are further heads, or belong to an encoder's tokens.
        if 1 in self._by_shift:
            return self._by_shift[1]
        is_recurrent = self._reads_each_position and len(self._recurrent) == 1
        if len(self._by_shift) == 1 and (self._has_causal_mask or is_recurrent or self._is_decoder()):
            return self._by_shift.popitem()[1]
        return None

    def _is_decoder(self) -> bool:
        """Hugging Face's attention layers say whether they are causal."""
        flagged = (layer for layer in self.run.module.modules() if vars(layer).get("is_causal") is True)
        return any(not source.is_user_class(type(layer)) for layer in flagged)

    def _is_causal(self, call: Call) -> bool:
        if call.name in ("where", "masked_fill"):
            mask = call[0 if call.name == "where" else 1]
        elif attention_arguments(call).get("is_causal"):
            return True
        else:
            mask = attention_arguments(call).get("attn_mask")
        if not isinstance(mask, Tensor) or mask.ndim < 2 or not mask.shape[-1] == mask.shape[-2] >= 4:
            return False
        corner = mask.detach()[(0,) * (mask.ndim - 2)][:4, :4].cpu()
        visible = corner == corner[0, 0]
        fits_tokens = any(mask.shape[-1] in tokens.shape for tokens, _ in self._tokens)
        return fits_tokens and visible.equal(visible.new_ones(4, 4).tril())

    def _align(self, call: Call) -> None:
        """Find the shift at which every counted label is an input token. The sequences may be rows or columns."""
        if not are_tokens(call, call[1]):
            return
        labels = call[1].cpu()
        for tokens, padding_id in self._tokens:
            for dimension, rows in enumerate((tokens, tokens.T)):
                count, length = rows.shape
                if length >= 4 and labels.numel() in (count * length, count * (length - 1)):
                    label_rows = labels.reshape(-1, count).T if dimension else labels.reshape(count, -1)
                    self._find_shift(call, rows, label_rows, padding_id)

    def _find_shift(self, call: Call, tokens: Tensor, labels: Tensor, padding_id: int | None) -> None:
        for shift in (1, 0, 2):
            width = min(labels.shape[1], tokens.shape[1] - shift)
            counted = labels[:, :width] != call["ignore_index"]
            if counted.sum() < _MIN_TOKENS or (labels[:, :width] != tokens[:, shift : shift + width])[counted].any():
                continue
            if shift == 1:
                self._by_shift[shift] = _counted_padding(call, counted, *padding_of(call, tokens, padding_id))
            else:
                self._by_shift[shift] = LABEL_SHIFT.finding(*_WRONG_SHIFTS[shift], location=call.location())
            return


def _layout(vectors: Tensor) -> tuple[int, int]:
    """The number of values and of features, which stay when the positions of all samples are put in one dimension."""
    return vectors.numel(), vectors.shape[-1]


def _counted_padding(call: Call, counted: Tensor, padded: Tensor, certain: bool) -> Finding | None:
    """The first padding token may stand for the end of the text, so only those after it count."""
    share = float((padded[:, :-1] & padded[:, 1:] & counted).sum() / counted.sum())
    if not share or call["reduction"] == "none" or call["weight"] is not None:
        return None
    ignored = call["ignore_index"]
    finding = LABEL_SHIFT.finding(
        f"the loss counts {'padding' if certain else 'what looks like padding'}: {share:.0%} of this batch's labels",
        f"set the labels of padding to {ignored}, as in labels.masked_fill(attention_mask == 0, {ignored})",
        location=call.location(),
    )
    return finding if certain and share >= 0.1 else severity.as_note(finding)
