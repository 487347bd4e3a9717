"""Times to an event, beside R's coxph."""

from benchmarks.scales import race


def run() -> None:
    race({"survival": 3, "frailty": 10})
