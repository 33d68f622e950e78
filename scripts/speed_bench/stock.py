"""Stock TRL on the rows of a run directory. It is in the package, since `alignment selftest` uses it too."""

from alignment.selftest.stock import ordered_rows, stock_classes, stock_trainer

CLASSES = {stage: stock_classes(stage) for stage in ("sft", "reward", "dpo", "kto")}

__all__ = ["CLASSES", "ordered_rows", "stock_trainer"]
