"""Times a stepper's turn as a rank does, without a conductor."""

from factorbench.worker.background import Background
from factorbench.worker.loop import Clock


def take_turn(stepper, turn):
    return stepper.run(Clock(stepper, Background()).take(turn))
