"""Whether a watch has seen anything that "no finding" could speak for."""

from dataclasses import dataclass, field

import torch

NOTHING_WATCHED = (
    "Nothing was watched: no forward pass, backward pass or update was seen in this process. Put "
    "`with ampteach.watch():` around the loop itself; if the loop runs in processes that "
    "torch.multiprocessing.spawn has not started, then inside each of them."
)
_OTHER_TRAINERS = "Other threads ran backward or stepped at the same time, and were not watched."
_GAVE_UP = (
    "Several threads trained at the same time, so the watch stopped looking. Train one model at a "
    "time, or each in a process of its own."
)


@dataclass
class Coverage:
    saw_work: bool = False  # a forward pass, a backward pass or an optimizer's step
    saw_half: bool = False
    emulated: bool = False  # "cuda" has meant the CPU
    missed_operators: bool = False  # the full level has seen a loop that it could not trace
    missed_outputs: bool = False  # of a model that was not called as such, or returned no tensor
    other_trainers: bool = False  # threads that trained beside the one that is watched
    gave_up: bool = False  # because of those
    autocast_devices: set[str] = field(default_factory=set)  # the device types that were asked for
    half_autocast_devices: set[str] = field(default_factory=set)  # and those where it took effect

    def caveat(self, traced: bool) -> str | None:
        """What a report must say first. `traced`: every operator was seen."""
        if self.other_trainers:
            return _GAVE_UP if self.gave_up else _OTHER_TRAINERS
        if not self.saw_work and not self.saw_half:
            return NOTHING_WATCHED
        if self.saw_half:
            return None
        head = "No 16-bit arithmetic was watched, so this says nothing about mixed precision."
        if "cuda" in self.autocast_devices and not (self.emulated or torch.cuda.is_available()):
            return (
                f'{head} Without a GPU, torch switches autocast("cuda") and GradScaler() off. Run '
                "on a GPU, or emulate one: `ampteach watch --emulate-cuda SCRIPT`, or put "
                "`with ampteach.emulate_cuda(redirect=True):` around the watch."
            )
        if not traced:
            head += " The light level sees autocast and 16-bit weights, but not manual casts."
        return f"{head} Switch torch.autocast on, for the device that the model is on."
