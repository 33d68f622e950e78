"""What the product asks about a stage or a method, and where it finds them. Nothing here imports torch."""

from alignment.specs.method import Method, Trains
from alignment.specs.registry import AUTO, METHODS, STAGES, method_named, register
from alignment.specs.stage import Head, Rows, Stage

__all__ = ["AUTO", "METHODS", "STAGES", "Head", "Method", "Rows", "Stage", "Trains", "method_named", "register"]
