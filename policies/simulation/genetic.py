"""A genetic search of the unit cube, made of DEAP's operators."""

import random
from collections.abc import Callable, Iterator, Sequence

Genes = Sequence[float]
Cost = tuple[float, ...]  # compared in order; less is better

_CROSSOVER = 0.5  # the chance that a pair of parents is crossed
_MUTATION = 0.35  # the chance that a child is mutated
_GENES_MUTATED = 2  # on average
_SPREAD = 5  # DEAP's eta: the lower, the further children fall from their parents
_TOURNAMENT = 3


def evolve(
    start: Genes, costs: Callable[[list[Genes]], list[Cost]], size: int, seed: int
) -> Iterator[Genes]:
    """Yield the best so far: of the first population, then after each generation, for ever.

    `start` is in the first population, and is given up only for something better.
    DEAP draws on the `random` module's shared generator, so this seeds it.
    """
    try:
        from deap import algorithms, base, tools  # type: ignore[import-untyped, unused-ignore]
    except ImportError:
        raise ValueError("tuning needs DEAP; pip install 'uemfs[tune]'") from None

    class Individual(list[float]):
        def __init__(self, genes: Genes) -> None:
            super().__init__(genes)
            self.fitness = fitness()

    fitness = type("Fitness", (base.Fitness,), {"weights": (-1.0, -1.0)})
    cube = {"eta": _SPREAD, "low": 0.0, "up": 1.0}
    toolbox = base.Toolbox()
    toolbox.register("clone", Individual)
    toolbox.register("mate", tools.cxSimulatedBinaryBounded, **cube)
    chance = min(1, _GENES_MUTATED / len(start))
    toolbox.register("mutate", tools.mutPolynomialBounded, indpb=chance, **cube)

    random.seed(seed)
    # Half begin near the current values, which are often good, and half anywhere.
    population = [Individual(start)]
    population += [toolbox.mutate(Individual(start))[0] for _ in range(size // 2)]
    population += [Individual([random.random() for _ in start]) for _ in range((size - 1) // 2)]
    best = population[0]
    while True:
        state = random.getstate()  # a discipline may draw on it too
        for individual, cost in zip(population, costs([*population]), strict=True):
            individual.fitness.values = cost
        best = max([best, *population], key=lambda individual: individual.fitness)
        yield best
        random.setstate(state)
        parents = tools.selTournament(population, size - 1, _TOURNAMENT)
        population = [best, *algorithms.varAnd(parents, toolbox, _CROSSOVER, _MUTATION)]
