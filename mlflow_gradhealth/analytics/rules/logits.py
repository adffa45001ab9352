"""The rule for what feeds the loss."""

from collections.abc import Iterator

from ...records import Event
from .. import signs, wording
from ..findings import CRITICAL, WARNING, Finding
from ..training import Training
from .registry import rule


@rule("squashed-logits", rank=130, explains="lr-too-low vanishing-gradient zero-gradient")
def squashed_logits(t: Training) -> Iterator[Finding]:
    """A softmax or sigmoid feeds a loss that applies one again, or a softmax is taken over a single unit."""
    last = t.running_layers[-1:]
    for event in t.events_of(Event.ONE_UNIT_SOFTMAX):
        # Attention over a single position does that too, and does no harm.
        if event.next_layer is None or event.next_layer in last or signs.gradient_stopped(t, t.length):
            yield Finding(
                CRITICAL,
                event.next_layer or event.layer,
                event.step,
                "A softmax is taken over one unit, so it is 1 for every input and passes back no gradient.",
                "use a sigmoid for one unit, or give the layer a unit for each class. Check the softmax's axis.",
            )
            return
    for event in t.events_of(Event.SQUASHED)[:1]:
        yield Finding(
            WARNING,
            event.next_layer or event.layer,
            event.step,
            f"The model ends in a {event.operation}, and the loss ({event.text}) takes that for logits and squashes it "
            f"again. The model can never be confident, and its gradient is weak.{wording.loss_course(t)}",
            f"remove the {event.operation} and give the loss raw logits, or use a loss that takes probabilities.",
        )
