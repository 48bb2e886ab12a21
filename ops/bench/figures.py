"""What a scenario reports, and how it is judged."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import median, quantiles


@dataclass(frozen=True)
class Target:
    """The worst acceptable median for `subject`.

    With `times`, `bound` is a multiple of the best median among the subjects that match that pattern.
    """

    bound: float
    times: str | None = None
    subject: str = "belfry"


@dataclass(frozen=True)
class Measure:
    """One quantity that subjects are compared on. More is better for a rate (a unit in "/s"), else less."""

    title: str
    unit: str
    targets: tuple[Target, ...] = ()

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def of(self, subject: str, value: float) -> "Figure":
        return Figure(self, subject, value)


@dataclass(frozen=True)
class Figure:
    measure: Measure
    subject: str
    value: float


@dataclass(frozen=True)
class Verdict:
    """`reached` and `met` are None when a side of the comparison was not measured."""

    target: Target
    reached: float | None = None
    met: bool | None = None


@dataclass(frozen=True)
class Result:
    """Every round's values of one measure, by subject."""

    measure: Measure
    rounds: Mapping[str, list[float]]

    @property
    def medians(self) -> dict[str, float]:
        return {subject: median(values) for subject, values in self.rounds.items()}

    @property
    def verdicts(self) -> list[Verdict]:
        return [self._judge(target) for target in self.measure.targets]

    def _judge(self, target: Target) -> Verdict:
        medians = self.medians
        if target.subject not in medians:
            return Verdict(target)
        reached = medians[target.subject]
        if target.times:
            rivals = [value for subject, value in medians.items() if fnmatchcase(subject, target.times)]
            if not rivals:
                return Verdict(target)
            reached /= max(rivals) if self.measure.is_rate else min(rivals)
        return Verdict(
            target, reached, reached >= target.bound if self.measure.is_rate else reached <= target.bound
        )


def collate(figures: Iterable[Figure]) -> list[Result]:
    rounds: dict[Measure, dict[str, list[float]]] = {}
    for figure in figures:
        rounds.setdefault(figure.measure, {}).setdefault(figure.subject, []).append(figure.value)
    return [Result(measure, values) for measure, values in rounds.items()]


def percentile(values: Iterable[float], percent: int) -> float:
    return quantiles(values, n=100, method="inclusive")[percent - 1]
