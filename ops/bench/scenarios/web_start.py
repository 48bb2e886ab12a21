"""What Belfry adds to a project's web process, from its start to its first Celery call."""

import json
import subprocess
import sys
from collections.abc import Iterator
from statistics import median

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..site import Site

STARTS = 5
SUBJECTS = {"without the admin": {}, "with the admin": {"BENCH_ADMIN": "1"}}
MEMORY = Measure("More memory (RSS)", "MB", tuple(Target(4, subject=each) for each in SUBJECTS))
TIME = Measure("More time", "ms", tuple(Target(100, subject=each) for each in SUBJECTS))
MODULES = Measure("More modules", "modules")

WEB_PROCESS = """
import json, re, sys, time

began = time.monotonic()
from django.core.wsgi import get_wsgi_application
from django.urls import get_resolver
from ops.bench.systems.shop_app import task

get_wsgi_application()
get_resolver().reverse_dict
task.delay(0)
elapsed = time.monotonic() - began
[kibibytes] = re.findall(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())
print(json.dumps([int(kibibytes) * 1024 / 1e6, elapsed * 1000, len(sys.modules)]))
"""


def run(lab: Lab) -> Iterator[Figure]:
    if len(systems := lab.systems("shop-belfry", "shop-celery")) < 2:
        return
    with lab.site(systems[0]) as with_belfry, lab.site(systems[1]) as without:
        for subject, variables in SUBJECTS.items():
            starts = [(_start(with_belfry, variables), _start(without, variables)) for _ in range(STARTS)]
            for place, measure in enumerate((MEMORY, TIME, MODULES)):
                yield measure.of(subject, median(ours[place] - theirs[place] for ours, theirs in starts))


def _start(site: Site, variables: dict[str, str]) -> list[float]:
    printed = subprocess.check_output([sys.executable, "-c", WEB_PROCESS], env=site.environment | variables)
    figures: list[float] = json.loads(printed)
    return figures
