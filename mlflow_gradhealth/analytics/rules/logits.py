"""The rule for what feeds the loss."""

from collections.abc import Iterator

from ...records import Event
from .. import features, wording
from ..findings import CRITICAL, WARNING, Evidence, Finding, Stage
from ..history import History
from .registry import rule


@rule("squashed-logits", Stage.DATA, Evidence.CERTAIN)
def squashed_logits(h: History) -> Iterator[Finding]:
    """A softmax or sigmoid feeds a loss that applies one again, or a softmax is taken over a single unit."""
    last = h.running_layers[-1:]
    for event in h.events_of(Event.ONE_UNIT_SOFTMAX):
        # Attention over a single position does that too, and does no harm.
        if event.next_layer is None or event.next_layer in last or features.gradient_stopped(h, h.length):
            yield Finding(
                CRITICAL,
                event.next_layer or event.layer,
                event.step,
                "A softmax is taken over one unit, so it is 1 for every input and passes back no gradient.",
                "use a sigmoid for one unit, or give the layer a unit for each class. Check the softmax's axis.",
            )
            return
    for event in h.events_of(Event.SQUASHED)[:1]:
        yield Finding(
            WARNING,
            event.next_layer or event.layer,
            event.step,
            f"The model ends in a {event.operation}, and the loss ({event.text}) takes that for logits and squashes it "
            f"again. The model can never be confident, and its gradient is weak.{wording.loss_course(h)}",
            f"remove the {event.operation} and give the loss raw logits, or use a loss that takes probabilities.",
            reach=last,  # it weakens the gradient, and accounts for nothing that is too large
            # Where no gradient is left for it to weaken, something else has stopped the training.
            stage=Stage.SYMPTOM if features.gradient_stopped(h) and h.finite("grad_norm").iloc[0] > 0 else None,
        )
