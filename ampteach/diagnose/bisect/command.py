"""`ampteach bisect`: the result goes to standard output, and the progress to standard error."""

import argparse
import os
import re
import sys
from functools import partial
from pathlib import Path

import torch

from ampteach.diagnose import program
from ampteach.diagnose.bisect.inquiry import inquire
from ampteach.diagnose.bisect.isolation.scratch import Scratch
from ampteach.diagnose.bisect.running.subjects import Script
from ampteach.diagnose.bisect.runs import TIME_LIMIT, Limits
from ampteach.diagnose.bisect.stages.baseline import ONE_RANK
from ampteach.diagnose.bisect.symptoms import symptom_of
from ampteach.diagnose.watch.outlet import say
from ampteach.errors import UsageError
from ampteach.outputs import write_output

_LAUNCHERS = re.compile(r"torch\.distributed\.(run|launch)|accelerate\.commands\..*|deepspeed.*")


def bisect_command(args: argparse.Namespace) -> int:
    if "TORCHELASTIC_RUN_ID" in os.environ or (args.module and _LAUNCHERS.fullmatch(args.script)):
        raise UsageError(ONE_RANK)
    if args.module:
        program.check_module(args.script)
    symptom = symptom_of(args.metric, args.below, args.above)
    limits = Limits(TIME_LIMIT if args.time_limit is None else args.time_limit, args.run_limit)
    with Scratch(Path.cwd(), args.allow_write) as scratch:
        script = Script(args.script, args.arguments, args.module, args.emulate_cuda, scratch)
        show = partial(say, stream=sys.stderr)
        result, was_interrupted = inquire(script, symptom, limits, show)
    result.emulated = args.emulate_cuda and not torch.cuda.is_available()
    say(f"\n{result}", sys.stdout)
    if args.json is not None:
        write_output(args.json, result.to_json() + "\n")
    if args.patch is not None and result.patch is not None:
        write_output(args.patch, result.patch)
    elif args.patch is not None:
        say(f"There is no patch, so {args.patch} was not written.", sys.stderr)
    return 130 if was_interrupted else int(result.verdict == "unclear")
