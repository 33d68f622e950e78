"""What sampling, a reference and a reward model add to the plan of an online stage."""

from alignment.planning.hardware import Machine
from alignment.planning.memory import Estimate
from alignment.planning.step import Step
from alignment.recipe.schema import Recipe


def sequences_per_row(recipe: Recipe) -> int:
    return 1


def estimate(recipe: Recipe, machine: Machine, step: Step, training: Estimate) -> Estimate:
    return training


def obstacle(recipe: Recipe, machine: Machine, sharding: str) -> str | None:
    return None


def deviations(recipe: Recipe, machine: Machine) -> list[str]:
    return []


def notes(recipe: Recipe, machine: Machine) -> list[str]:
    return []
