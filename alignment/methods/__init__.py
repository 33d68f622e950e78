"""The shipped methods. Each has its defaults in recipes/method, and some have a mixin in training/methods."""

from alignment.methods.freeze import FREEZE
from alignment.methods.galore import GALORE
from alignment.methods.mezo import MEZO
from alignment.methods.standard import FULL, INT8, LORA, QLORA

SHIPPED = (FULL, LORA, QLORA, INT8, FREEZE, GALORE, MEZO)
