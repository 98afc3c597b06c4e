"""How the speed benchmarks say what held, and whether the machine was quiet enough to tell."""

import sys

import psutil

_missed = []
_at_the_start = psutil.cpu_times()._asdict()


def chosen(known):
    """The parts that the command line names; by default, all."""
    if unknown := [name for name in sys.argv[1:] if name not in known]:
        sys.exit(f"There is no part {unknown[0]}; choose from {', '.join(known)}.")
    return sys.argv[1:] or known


def verdict(what, holds):
    if not holds:
        _missed.append(what)
    print(f"{'ok    ' if holds else 'MISSED'} {what}", flush=True)


def finish():
    """Exits 1 if a floor was missed."""
    print(f"\nMissed, on {psutil.cpu_count()} cores: {len(_missed)}", *_missed, sep="\n  ")
    spent = {kind: seconds - _at_the_start[kind] for kind, seconds in psutil.cpu_times()._asdict().items()}
    if "steal" in spent:  # Linux counts the time in which a virtual machine's core had to wait for its host
        share = spent["steal"] / (spent["steal"] + spent["user"] + spent["system"])
        print(f"Other virtual machines took {share:.0%} of the time that the cores wanted.")
    sys.exit(bool(_missed))
